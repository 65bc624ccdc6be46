"""task=audit. Each point of a grid is an audit of its own."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from dpkfc import registry
from dpkfc.audit.findings import REFUTATION_LEVEL, Finding, Rows
from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.assembly.finding import digest_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.record import tracked_run
from dpkfc.experiment.config.identity import label, settings
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.audit_record import FOLDER, Record
from dpkfc.experiment.runs.folder import RunFolder, finite, require_writable
from dpkfc.experiment.runs.group import launched_as
from dpkfc.experiment.runs.tracker import Tracker
from dpkfc.registry import option, tasks
from dpkfc.tasks.audited import AuditedRun, StillRunningError
from dpkfc.tasks.multirun import validated
from dpkfc.terminal import print_table

CAVEAT = "An audit can refute a claim, and never prove one."
_MANY_MODELS = ("clipbkd", "membership", "file", "provider", "memorisation", "secrets")


@tasks.register("audit")
def audit(
    configs: Sequence[Config],
    *,
    confidence: Annotated[float, option("of the lower bound", ge=0.5, lt=1)] = 0.95,
) -> None:
    """Attack each config's run, and report a lower bound on its epsilon."""
    if len({repr(config.task) for config in configs}) > 1:
        raise UsageError("task.confidence takes one value here")
    for config in configs:
        _refuse_unsuitable(config)
    validated(configs)
    audits = {_folder(config): config for config in configs}
    print(CAVEAT, flush=True)
    problems = []
    for folder, config in audits.items():
        print(f"\n{'would audit' if config.dry_run else 'audit'}: {folder.name}", flush=True)
        try:
            if not config.dry_run and (record := _run(config, folder, confidence)).refuted:
                problems.append(f"{folder.name}: {record.verdict}")
        except StillRunningError:
            print("its models are queued or running; the same command, without rerun=true, goes on")
        except RunsFailedError as error:
            problems.append(f"{folder.name}: {error}")
    if problems:
        raise RunsFailedError("\n".join(problems))


def _refuse_unsuitable(config: Config) -> None:
    kind = config.audit.name
    registry.audits.options(config.audit)
    require_writable(config.sweep_folder)
    if launched_as().size > 1:
        raise UsageError("start an audit from one process")
    if config.trial or config.edit_path:
        raise UsageError("trial and edit_path do not apply to task=audit. Leave them out.")
    if config.release and kind != "mechanism":
        raise UsageError(
            f"audit={kind} reads the data without noise, which release=true forbids. Set "
            "release=false, and guard its output as you guard the data; or use audit=mechanism."
        )
    if config.has_sites and kind != "file":
        raise UsageError(
            f"audit={kind} cannot reach into sites. Each trains as a run without sites does, so "
            "audit that, or use audit=file."
        )
    if config.method.fedavg and config.fedavg.quantile and kind in ("mechanism", "one_run"):
        raise UsageError(f"audit={kind} needs a fixed clip norm. Leave fedavg.quantile out.")
    data = None if kind == "file" else read(config).require_roles("task=audit").data
    if kind in ("clipbkd", "membership") and not (data and data.test):
        raise UsageError(f"audit={kind} needs test rows. Set dataset.test_share above 0.")
    if config.rerun and getattr(config.launcher, "wait", True) is False:
        raise UsageError("rerun=true needs launcher.wait=true here, to replace all of the models")
    if config.launcher.name != "local" and kind not in _MANY_MODELS:
        raise UsageError(
            f"audit={kind} has nothing to submit, and would run here. Leave launcher out."
        )


def _folder(config: Config) -> Path:
    options = registry.audits.options(config.audit).model_dump(exclude_defaults=True)
    digest = digest_of(config, dict(sorted(options.items())))
    return config.sweep_folder / FOLDER / f"{config.audit.name}-{label(config)}-{digest}"


def _run(config: Config, folder: Path, confidence: float) -> Record:
    from dpkfc.audit.figures import draw
    from dpkfc.experiment.report.artifacts import write_artifacts

    # The node that submits jobs may have no GPU.
    is_local = config.launcher.name == "local"
    here = config if is_local else config.model_copy(update={"device": "auto"})
    with RunFolder(folder).locked():
        target = AuditedRun(config, choose_device(here))
        finding: Finding = registry.audits.build(config.audit, target)
        tables = ({"checks": _checks(finding)} if finding.checks else {}) | finding.tables
        measured = next(iter(tables.values()))
        record = _record(config, finding, measured, confidence, target.delta)
        claimed = "none" if record.epsilon_claimed is None else f"{record.epsilon_claimed:.3g}"
        outcome = (
            f"epsilon claimed: {claimed}; at least {record.epsilon_lower_bound:.3g} "
            f"with {100 * confidence:g}% confidence"
        )
        title = [f"{record.audit} audit of {record.method} on {record.dataset}", outcome]
        write_artifacts(folder, tables, partial(draw, record), title)
        record.save(folder)
        tracker = Tracker(tracked_run(config), folder)
        tracked = tracker.finish_audit(record.model_dump(), folder / "figure.png")
    cells = ([f"{x:.4g}" if isinstance(x, float) else x for x in row.values()] for row in measured)
    print_table([*record.measured[0]], cells)
    print(f"{outcome}\nverdict: {record.verdict}\nsaved to {folder}", flush=True)
    if tracked:
        print(f"W&B: {tracked}")
    return record


def _checks(finding: Finding) -> Rows:
    return [
        {
            "check": check.name,
            "measured": check.measured,
            "expected": check.expected,
            "p_value": check.p_value,
            "outcome": "FAILED" if finding.fails(check) else "passed",
        }
        for check in finding.checks
    ]


def _record(
    config: Config, finding: Finding, measured: Rows, confidence: float, delta: float
) -> Record:
    reasons = finding.refutations()
    return Record(
        audit=config.audit.name,
        dataset=config.dataset.name,
        model=config.model.name,
        method=config.method.name,
        seed=config.seed,
        epsilon_claimed=finding.epsilon_claimed,
        delta=delta,
        epsilon_lower_bound=finding.bound(1 - confidence),
        confidence=confidence,
        refuted=bool(reasons),
        refutation_level=REFUTATION_LEVEL,
        refutable_below=finding.ceiling(REFUTATION_LEVEL / 2) if finding.ceiling else None,
        reasons=reasons,
        measured=[finite(row) for row in measured],
        options=registry.audits.options(config.audit).model_dump(),
        settings=settings(config),
    )
