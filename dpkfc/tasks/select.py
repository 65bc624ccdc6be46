"""task=select: a search whose whole cost is in the ledger, and of which only the best run stays."""

import contextlib
import io
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from dpkfc import migrations
from dpkfc.data.spelling import column_name
from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.experiment.assembly.accounts import ledger_of
from dpkfc.experiment.assembly.charging import claim_of, preview
from dpkfc.experiment.assembly.discovery import with_count
from dpkfc.experiment.assembly.finding import (
    Run,
    changed_defaults,
    digest_of,
    find,
    paid_under_other_defaults,
)
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.record import warn_of_exposure
from dpkfc.experiment.config.compose import Point, varied
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.findings import Findings
from dpkfc.experiment.runs.folder import RunFolder, require_writable
from dpkfc.experiment.runs.progress import WIDTH, no_better_than_a_constant, summary
from dpkfc.experiment.tuning.space import Space
from dpkfc.files import private_files, read_versioned, write_json, writing
from dpkfc.options import flatten
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.tasks.multirun import validated
from dpkfc.tasks.rounds import PlannedRun, run_round
from dpkfc.tasks.search import VALIDATION, space_around
from dpkfc.terminal import warn

VERSION = 2
_FILE, _TRIALS = "draw.json", "trials"
_USUAL = {"lr_factor": [0.25, 4.0]}
_METRICS = {  # the first is the default
    "classification": ("accuracy", "brier"),
    "multilabel": ("brier",),
    "regression": ("rmse",),
}
_FIXED = ("dataset", "release", "selection", "parent", "privacy", "public_share")


class _Draw(BaseModel):
    """The secret of a selection. Once it has a winner, the other trials are forgotten."""

    reservation: str
    trials: list[Point]
    findings: Findings = Findings(pays=False)  # the one count, which all trials share
    is_decided: bool = False


@tasks.register("select")
def select(
    config: Config,
    *,
    trials: Annotated[float, option("their mean number", ge=5, le=1000)] = 10,
    metric: Annotated[
        Literal["accuracy", "brier", "rmse"] | None, option("null suits the objective")
    ] = None,
    space: Annotated[dict[str, Any], option("KEY=[LOW,HIGH], more choices, or null")] = {},  # noqa: B006
) -> None:
    """Train a random number of trials within one epsilon, and keep the best by a noisy score."""
    if config.rerun:
        raise UsageError("rerun does not apply to task=select. Choose another name to start anew.")
    require_writable(config.sweep_folder)
    stated = flatten(space)
    trial = _as_trial(config, trials, metric)
    ranges = space_around(trial, space, _USUAL)
    home = _home_of(trial, ranges)
    if not home.path.exists():  # the same command may have paid under other defaults
        earlier = [*config.sweep_folder.glob("*"), *home.path.parent.glob(f"*/{_TRIALS}/*/*")]
        changed: Point = {}
        while more := changed_defaults(trial, ranges.ranges, earlier):  # a method brings its keys
            changed |= more
            ranges = space_around(trial := varied(trial, more), space, _USUAL)
        if changed and not (home := _home_of(trial, ranges)).path.exists():
            raise paid_under_other_defaults(changed)
    ends = ({key: x} for key, values in stated.items() for x in values or ())
    _require_alike(trial, [{"seed": trial.seed + 1}, *ends])
    whole = replace(find(trial), folder=home)  # the selection, as the ledger sees it
    is_new = not (home.path / _FILE).exists()
    plan = (whole if is_new else whole.knowing(_stored(home).findings)).plan
    assert plan
    print(
        f"about {trials:g} trials, each of epsilon "
        f"{format_epsilon(plan.guarantee(plan.schedule.steps).of_one_trial().epsilon)}, search "
        f"{', '.join(ranges.ranges)}. The best, and its choice, cost epsilon {config.epsilon:g}.",
        *(
            preview([whole])
            if is_new
            else ["This search has begun already, and costs nothing more."]
        ),
        sep="\n",
        flush=True,
    )
    if config.dry_run:
        return
    with private_files(config.release), home.locked():
        home.create()
        if not (home.path / _FILE).exists():
            draw = _drawn(trial, ranges, trials, with_count(whole).findings)
            _require_alike(trial, draw.trials)
            _save(home, draw)
        draw = _stored(home)
        if not draw.is_decided:
            warn_of_exposure(trial, whole.inputs)
            _charge(whole, draw)
            _save(home, draw := _decided(trial, home, draw))
        _conclude(trial, home, draw)


def _as_trial(config: Config, trials: float, metric: str | None) -> Config:
    """Make the run that each trial varies, and refuse it now if it could not run."""
    if not config.method.private or config.epsilon is None or config.method.is_oracle:
        raise UsageError("task=select needs a private method and an epsilon. Or use task=tune.")
    if config.has_sites or config.parent.path:
        raise UsageError("task=select cannot account for sites or a parent. Leave them out.")
    run = varied(config, {"task": "train"})
    data = read(run).data
    label = column_name((config.dataset.model_extra or {}).get("label") or "")
    if data.objective == "regression" and data.discovery and label in data.discovery.columns:
        raise UsageError(
            "trials that each discover the label's range have scores in different units. State "
            "it, as in 'dataset.ranges.LABEL=[0,100]'."
        )
    if not (allowed := _METRICS.get(data.objective)):
        raise UsageError("task=select scores classes, labels and numbers, and no texts or rows.")
    if metric not in (None, *allowed):
        raise UsageError(f"task.metric must be {' or '.join(allowed)} for this objective")
    # Where an outcome is rare, as it often is in a table, all trials have the same accuracy.
    usual = allowed[-1] if config.dataset.name == "csv" else allowed[0]
    changes: Point = {"selection.trials": trials, "selection.metric": metric or usual}
    changes |= {"validation": VALIDATION} if data.validation is None else {}
    (checked,) = validated([varied(run, changes | {"wandb.mode": "disabled"})]).values()
    return checked


def _require_alike(trial: Config, points: Iterable[Point]) -> None:
    """Raise unless each of these trials reads the same rows, and makes the same releases."""

    def cost(config: Config) -> object:
        run = Run.of(config, read(config)).knowing(Findings())
        return run.hashes, run.plan and run.plan.own_releases

    for point in points:
        is_fixed = any(key.partition(".")[0] in _FIXED for key in point)
        if is_fixed or cost(varied(trial, point)) != cost(trial):
            raise UsageError(
                f"{', '.join(point)} changes what a trial reads or releases, and all trials must "
                "cost the same. Leave it out of task.space, and let no key follow it."
            )


def _drawn(trial: Config, space: Space, mean: float, findings: Findings) -> _Draw:
    from scipy.stats import poisson

    streams = Streams.create(None if trial.release else trial.seed).branch("selection")

    def uniform(purpose: str, number: int = 0) -> float:
        return (streams.seed(purpose, number) % 2**52 + 0.5) / 2**52

    # The seeds are random too, since the winner's would otherwise tell how many came before it.
    points = [
        space.overrides(space.at([uniform(f"key/{key}", n) for key in space.ranges]))
        | {"seed": streams.seed("seed", n) % 2**31}
        for n in range(int(poisson.ppf(uniform("count"), mean)))
    ]
    return _Draw(reservation=secrets.token_hex(16), trials=points, findings=findings)


def _run_at(trial: Config, home: RunFolder, point: Point) -> PlannedRun:
    place = {"output_root": str(home.path / _TRIALS), "name": trial.name}  # whatever else names one
    return PlannedRun.of(varied(trial, point).model_copy(update=place))


def _decided(trial: Config, home: RunFolder, draw: _Draw) -> _Draw:
    runs = [_run_at(trial, home, point) for point in draw.trials]
    for run in runs:
        if trial.release and not run.folder.reservation():  # all share the selection's one charge
            with writing(run.folder.path):
                run.folder.path.mkdir(parents=True, exist_ok=True)
            draw.findings.save(run.folder)
            run.folder.charge(0, draw.reservation)
    with contextlib.redirect_stderr(io.StringIO()):  # a trial's warnings quote its scores
        have_ended = run_round(runs, in_this_process=True)
    if not have_ended:
        raise UsageError(f"another process trains in {home.path}. Wait for it.")
    scores = {
        number: (run.folder.result() or {})["validation_noisy_score"]
        for number, run in enumerate(runs)
        if not run.error
    }
    if runs and not scores:
        raise RunsFailedError(f"every trial failed, one of them because {runs[0].error}")
    best = [draw.trials[max(scores, key=scores.__getitem__)]] if scores else []
    return draw.model_copy(update={"trials": best, "is_decided": True})


def _conclude(trial: Config, home: RunFolder, draw: _Draw) -> None:
    if not draw.trials:
        raise RunsFailedError(
            "the random number of trials was 0, which the guarantee must allow for. The budget is "
            "spent. A higher task.trials makes this rarer."
        )
    run = _run_at(trial, home, draw.trials[0])
    winner = RunFolder(trial.sweep_folder / run.folder.path.name)
    with writing(winner.path):
        if run.folder.path.exists():
            run.folder.path.rename(winner.path)
        if (home.path / _TRIALS).exists():
            shutil.rmtree(home.path / _TRIALS)
    if (result := winner.result()) is None:
        raise UsageError(f"this selection is finished, and its run {winner.path} has been moved")
    _charge(replace(find(run.config), folder=winner), draw)
    chosen = " ".join(f"{key}={value}" for key, value in draw.trials[0].items())
    print(f"\n{'selected':<{WIDTH}} {chosen}\n{summary(result)}\n{'folder':<{WIDTH}} {winner.path}")
    if fault := migrations.fault_of_selection(result, winner.path):
        warn(f"this run {fault}.")
    if doubt := no_better_than_a_constant(result):
        warn(doubt)


def _charge(run: Run, draw: _Draw) -> None:
    """Enter the selection in the ledger, once. A further call points its entry at `run`."""
    if run.config.release:
        ledger_of(run.config).reserve(claim_of(run.knowing(draw.findings), draw.reservation))


def _home_of(trial: Config, ranges: Space) -> RunFolder:
    return RunFolder(trial.sweep_folder / "selections" / digest_of(trial, repr(ranges)))


def _stored(home: RunFolder) -> _Draw:
    return _Draw.model_validate(read_versioned(home.path / _FILE, VERSION, _Draw))


def _save(home: RunFolder, draw: _Draw) -> None:
    write_json(home.path / _FILE, {"format_version": VERSION} | draw.model_dump())
