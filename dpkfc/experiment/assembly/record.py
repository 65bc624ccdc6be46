"""What a run puts on record before its first step: its result, charge, statement and lineage."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import torch

from dpkfc.data import Data
from dpkfc.data.overlap import origin_of
from dpkfc.data.schema import Schema
from dpkfc.data.spelling import listing
from dpkfc.experiment.assembly.accounts import ledger_of
from dpkfc.experiment.assembly.assemble import Assembly
from dpkfc.experiment.assembly.discovery import keep
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.assembly.parent import may_be_split_by_position, write_lineage
from dpkfc.experiment.assembly.plan import chosen_by
from dpkfc.experiment.assembly.plugins import plugin_code
from dpkfc.experiment.assembly.reading import Inputs
from dpkfc.experiment.config.builders import with_defaults
from dpkfc.experiment.config.identity import RESULTS_VERSION, Fingerprints, label, run_id, settings
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.experiment.runs.tracker import TrackedRun
from dpkfc.files import write_json, write_text
from dpkfc.models.lm import revision_of
from dpkfc.privacy import risk
from dpkfc.privacy.ledger.account import Total
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.statement import statement
from dpkfc.terminal import say
from dpkfc.version import __version__

_LABELS = (
    "The classes were read from the rows without noise, so the weights' shape and the class names "
    "can show that a row with a rare label is there"
)
_LOCAL_STEPS = (
    "Each gradient below is an update from local steps. If the clip norm adapts, the count that it "
    "follows shares each sum's noise, and costs nothing more."
)
_SITES = (
    "Each site makes the releases below on its own rows, with all of the noise, and divides by its "
    "own expected batch. So the guarantee holds against the coordinator and the other sites too."
)
_SEVERAL_SITES = "A person at several sites, who is charged by each."
_OLD_PARENT = (
    "An earlier run on this data was made by a dpkfc that held rows out by position. If it held "
    "any out, its epsilon does not hold for the file, and neither does this one."
)


def initial_result(config: Config, data: Fingerprints) -> dict[str, Any]:
    """Make `result.json` with every key, as far as the config alone can fill it."""
    private = config.method.private and not config.method.is_oracle
    return {
        "status": "running",
        "run_id": run_id(config, data),
        "name": config.name,
        "experiment": config.experiment,
        "dataset": config.dataset.name,
        "model": config.model.name,
        "method": config.method.name,
        "seed": config.seed,
        "epsilon_target": config.epsilon if private else None,
        "unit": "user" if config.dataset.user_column else "example",
        **dict.fromkeys(("epsilon", "delta", "epsilon_total", "attack_tpr", "epsilon_of_change")),
        **dict.fromkeys(("accountant", "adjacency", "error")),
        **dict.fromkeys(("sampling_rate", "steps_planned", "class_names", "weights_sha256")),
        **dict.fromkeys(("noise_multiplier", "base_revision")),
        **dict.fromkeys(("test_accuracy", "test_loss", "validation_accuracy", "validation_loss")),
        "steps": 0,
        "steps_lost": 0,
        "secure_noise": config.release,
        "seconds": 0.0,
        "settings": settings(config) | ({"public_data": data.public[:8]} if data.public else {}),
        "stated": sorted(config._stated & settings(config).keys()),
        "data_fingerprint": data.private,
        "plugin_code": plugin_code(config),
        "results_version": RESULTS_VERSION,
        "dpkfc_version": __version__,
    }


def open_record(run: Run, assembly: Assembly, plan: PrivacyPlan | None) -> dict[str, Any]:
    """Charge the ledger, describe the run in its folder, and return what to add to its result.

    `plan` is None for a run without a guarantee.
    """
    config, inputs, folder, words = run.config, assembly.inputs, run.folder, None
    total = keep(run, whole=True)
    if inputs.words and inputs.words.idf is not None:
        words = config.public
        fitted = {"slots": inputs.words.slots, "idf": inputs.words.idf.tolist()}
        write_json(folder.path / "words.json", {"format_version": 1} | fitted)
    text = statement_of(config, plan, _unprotected(config, inputs), words, bool(total))
    write_lineage(config, run.inputs, folder.path, plan)
    _announce(config, inputs, plan, total)
    charged = {"epsilon_total": total.epsilon, "ledger": asdict(total)} if total else {}
    return charged | describe(config, assembly, folder, text) | label_exposure(inputs.source)


def statement_of(
    config: Config,
    plan: PrivacyPlan | None,
    unprotected: Sequence[str] = (),
    words: str | None = None,
    has_ledger: bool = False,
) -> str:
    """Write a run's privacy statement, apart from its subject."""
    probes = " and ".join(
        _public_name(config) if source == "public" else f"`{source}` probes"
        for source in config.method.sources
    )
    remarks = [_LOCAL_STEPS] * config.method.fedavg + [_SITES] * config.has_sites
    return statement(
        plan.whole if plan else None,
        secure=config.release,
        probes=probes,
        words=words,
        unprotected=[*unprotected, *[_SEVERAL_SITES] * config.has_sites],
        has_ledger=has_ledger,
        remarks=remarks,
    )


def describe(config: Config, assembly: Assembly, folder: RunFolder, text: str) -> dict[str, Any]:
    """Write a run's statement, config and schema, and return what its result says of the data."""
    used, data = assembly.config, assembly.data
    write_text(folder.path / "privacy.md", text)
    folder.write_config(with_defaults(config), config._command)
    Schema.of(data).save(folder.path)
    lr = None if used.lr == "auto" else used.lr  # a single release has none
    chosen = [f"lr={lr} clip={used.clip}"] if lr and "auto" in (config.lr, config.clip) else []
    schedule = assembly.release.spending.schedule
    if chosen and "auto" in (config.batch_size, config.epochs) and not config.has_sites:
        epochs = schedule.epochs_at(schedule.steps)
        chosen.append(f"batch_size={schedule.batch_size} epochs={epochs:.3g}")
    if used.loss != config.loss:
        chosen.append(f"loss={used.loss}")
    if used.kfac.trace_damping != config.kfac.trace_damping:
        chosen.append(f"kfac.trace_damping={used.kfac.trace_damping}")
    plan = assembly.release.plan
    if plan and config.privacy.bands == "auto" and plan.mechanism.parts > 1:
        chosen.append(f"privacy.bands={plan.mechanism.parts}")
    if chosen:
        say(f"chosen from the noise: {' '.join(chosen)}")
    return _risk(plan if assembly.release.spending.has_guarantee else None) | {
        "chosen": _chosen(config, used, plan) if config.release else {},
        "schema_sha256": Schema.load(folder.path).digest(),
        "class_names": data.class_names,
        "base_revision": revision_of(assembly.model),
        "objective": data.objective,
        "unit": data.train.unit,
        "subject": {
            "data": origin_of(config.dataset)[0].partition(".")[0] or config.dataset.name,
            "date": f"{datetime.now(UTC):%Y-%m-%d}",
        }
        | _sizes(assembly.inputs, plan),
        "lr": lr,
        "clip": used.clip if config.method.private else None,
    }


def _risk(plan: PrivacyPlan | None) -> dict[str, Any]:
    if plan is None:
        return {}
    return {
        "delta": plan.delta,
        "attack_tpr": risk.attack_tpr(plan.whole.trade_off),
        "attack_curve": plan.whole.trade_off,
        "epsilon_of_change": plan.whole.epsilon_of_change,
    }


def _chosen(config: Config, used: Config, plan: PrivacyPlan | None) -> dict[str, Any]:
    """The numbers that stand for `auto` from now on."""
    assert plan
    chosen: dict[str, Any] = {"delta": plan.delta, "clip": used.clip}
    chosen |= chosen_by(plan, config)
    if not config.has_sites and config.batch_size == "auto":
        chosen["batch_size"] = plan.schedule.batch_size
    if not config.has_sites and config.epochs == "auto":
        chosen["steps"] = plan.schedule.steps
    return chosen | used.model_dump(include={"lr", "lr_factor", "lr_over_noise", "loss"})


def _sizes(inputs: Inputs, plan: PrivacyPlan | None) -> dict[str, int]:
    data, units = inputs.data, _units(inputs.data)
    if plan and plan.counted:
        return {f"noisy_{units}": plan.schedule.dataset_size}
    sizes = {f"trained_{units}": data.train.units}
    if not inputs.pays:
        sizes[f"held_out_{units}"] = sum(x.units for x in (data.test, data.validation) if x)
    return sizes


def _units(data: Data) -> str:
    """How many rows users have is private."""
    return "rows" if data.train.users is None else "users"


def label_exposure(data: Data) -> dict[str, bool]:
    """Say whether the labels were read without noise, and whether one unit alone holds one."""
    is_lone = False
    if data.labels_unprotected:
        pairs = (
            x.targets if x.owners is None else torch.stack([x.targets, x.owners]).unique(dim=1)[0]
            for x in data.splits.values()
        )
        labels = torch.cat([*pairs])
        is_lone = bool(labels.bincount(minlength=data.classes).min() <= 1)
    return {"labels_unprotected": data.labels_unprotected, "has_lone_label": is_lone}


def recorder_of(
    config: Config,
    folder: RunFolder,
    result: dict[str, Any],
    opening: Callable[[PrivacyPlan | None], dict[str, Any]],
) -> Recorder:
    """Make what writes a run's folder, and mirrors it to W&B."""
    return Recorder(folder, result, tracked_run(config), opening, ledger_of(config))


def tracked_run(config: Config) -> TrackedRun:
    """Describe a run to W&B. Of a user's files, only options that are plain numbers may go."""
    is_open, is_benchmark = config.wandb.share_held_out, config.dataset.is_benchmark
    values = {
        key: value
        for key, value in settings(config).items()
        if is_benchmark
        or not key.startswith(("dataset.", "public_options.", "parent."))
        or (key.count(".") == 1 and isinstance(value, int | float))
    }
    tags = [config.method.name, config.dataset.name, config.experiment]
    hidden = config.release and not is_open, not (is_benchmark or is_open)
    return TrackedRun(
        config.wandb, label(config), config.name, config.task.name, tags, values, *hidden
    )


def _announce(
    config: Config, inputs: Inputs, plan: PrivacyPlan | None, total: Total | None
) -> None:
    """Say what was read and charged, and what will not be protected."""
    data = inputs.data
    if not config.dataset.is_benchmark:
        say(_size_in_words(inputs, plan))
        names = f": {listing(data.class_names, 20)}" if data.class_names else ""
        if data.target_range:
            say("a regression, from {:g} to {:g}".format(*data.target_range))
        elif data.objective not in ("density", "next_token"):
            say(f"{data.classes} classes{names}")
    if total:
        say(f"account {total.account} in {config.ledger_root}, with this run: {total}")
    warn_of_exposure(config, inputs)


def _size_in_words(inputs: Inputs, plan: PrivacyPlan | None) -> str:
    data = inputs.data
    if plan and plan.counted:
        size, error = plan.schedule.dataset_size, plan.counted.deviation
        held = ", and others are held out" if data.test or data.validation else ""
        return f"about {size:,} {_units(data)} to train on (a noisy count, +-{error:.0f}){held}"
    uses = {"to train on": data.train.units, "held out for testing": data.test.units}
    uses |= {"for validation": data.validation.units} if data.validation else {}
    read = sum(split.units for split in inputs.source.splits.values())
    uses |= {"public or unused": rest} if (rest := read - sum(uses.values())) > 0 else {}
    return f"read {read:,} {_units(data)}: " + ", ".join(f"{n:,} {x}" for x, n in uses.items())


def warn_of_exposure(config: Config, inputs: Inputs) -> None:
    """Warn of what a run will leave unprotected."""
    if not (config.dataset.is_benchmark or config.release):
        warnings.warn(
            "release=false on data that is no built-in benchmark: the noise follows from the seed, "
            "so anyone can regenerate it, held-out metrics go to W&B, and the ledger is not "
            "charged. Do not share these weights if the data is sensitive.",
            stacklevel=1,
        )
    elif inputs.data.labels_unprotected and not inputs.pays:
        warnings.warn(
            f"the labels are unprotected. {_LABELS}. State them, as in 'dataset.classes=[no,yes]'.",
            stacklevel=1,
        )
    if config.release and may_be_split_by_position(config, inputs):
        warnings.warn(_OLD_PARENT, stacklevel=1)


def _public_name(config: Config) -> str:
    return (
        "the rows declared public" if config.public_share else f"the public set `{config.public}`"
    )


def _unprotected(config: Config, inputs: Inputs) -> list[str]:
    lines = ["The choice among the trials of a search, by exact scores."] if config.trial else []
    if inputs.data.labels_unprotected:
        lines.append(f"The set of labels. {_LABELS}.")
    if config.public_share or config.trains_on_public:
        lines.append(f"All of {_public_name(config)}.")
    if config.shots:
        lines.append(
            "The choice of the shots, which read every label. The guarantee is for the chosen rows."
        )
    if (config.dataset.model_extra or {}).get("roles") and not inputs.pays:
        lines.append(
            "The roles of the columns, which came from a file. If an earlier run discovered them "
            "on this data, that cost is in epsilon_total, and not in this run's epsilon."
        )
    if config.parent.path:
        lines.append("Other data that the earlier runs saw; their own statements cover it.")
        lines += (
            [_OLD_PARENT] if config.release and may_be_split_by_position(config, inputs) else []
        )
    if config.privacy.name == "individual" and not config.release:
        lines.append("The checkpoints, which hold what each example has spent.")
    if config.diagnostics:
        lines.append("The metrics under `nonprivate/`, read from training data without noise.")
    return lines
