"""Read the runs, and check the values that the comparison rests on."""

import contextlib
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.status import RunState, State, states_of
from dpkfc.files import read_versioned

_Share = Annotated[float, Field(ge=0, le=1)]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Settings(_Checked):
    dataset: str
    model: str
    method: str
    seed: int
    epsilon: Annotated[float, Field(gt=0)] | None = None
    noise_multiplier: float | None = None


class _Result(_Checked):
    settings: _Settings
    data_fingerprint: str
    results_version: int = 1
    steps: int
    epsilon: Annotated[float, Field(ge=0)] | None
    test_accuracy: _Share
    validation_accuracy: _Share | None = None
    test_perplexity: float | None = None
    test_bleu: float | None = None
    test_rouge_l: float | None = None


class _RegressionResult(_Result):
    test_accuracy: None  # type: ignore[assignment]
    test_rmse: float


class _SegmentationResult(_Result):
    test_accuracy: _Share | None  # type: ignore[assignment]
    test_dice: _Share


_RESULTS: dict[str, type[_Result]] = {
    "regression": _RegressionResult,
    "segmentation": _SegmentationResult,
}


class Evaluation(_Checked, extra="allow"):
    """One row of `metrics.jsonl`."""

    step: int
    epoch: float
    test_accuracy: _Share | None = None
    validation_accuracy: _Share | None = None


@dataclass(frozen=True)
class Run:
    """A run as the report sees it."""

    run_id: str
    state: State
    reason: str
    settings: dict[str, Any]
    result: dict[str, Any]
    written_at: float = 0.0
    curve: dict[int, Evaluation] = field(default_factory=dict)  # by step
    curve_problem: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # reliability, coefficients, effects
    command: str = ""

    @property
    def seed(self) -> int:
        """The run's seed."""
        return int(self.settings["seed"])


def load_runs(
    sweep_folders: Sequence[Path], may_be_empty: bool = False, with_lost_steps: bool = False
) -> list[Run]:
    """Read every run under some names, finished or not. One that several have counts once."""
    runs = [
        _load(x, with_lost_steps) for home in sweep_folders for x in states_of(home, may_be_empty)
    ]
    best_last = sorted(runs, key=lambda run: (run.run_id, run.state == "finished", run.written_at))
    return _with_deltas([*{run.run_id: run for run in best_last}.values()])


def _with_deltas(runs: list[Run]) -> list[Run]:
    """Put for `delta=auto` the highest that it came to on a data set, which holds for all."""
    deltas = defaultdict[object, float](float)
    for run in (run for run in runs if run.settings.get("delta") == "auto"):
        name = run.settings.get("dataset")
        deltas[name] = max(deltas[name], run.result.get("delta") or 0)

    def settled(run: Run) -> Run:
        delta = run.settings.get("delta") == "auto" and deltas[run.settings.get("dataset")]
        return replace(run, settings=run.settings | {"delta": delta}) if delta else run

    return [*map(settled, runs)]


def _load(found: RunState, with_lost_steps: bool) -> Run:
    settings = found.settings if isinstance(found.settings, dict) else {}
    reason = _without_path(found.reason, found)
    run = Run(found.run_id, found.state, reason, settings, found.result or {})
    if run.state != "finished":
        return run
    if settings.get("trial"):
        return replace(run, state="trial", reason="a tuning trial has no test accuracy")
    if run.result["steps_lost"] and not with_lost_steps:
        reason += ", and is not counted; task.with_lost_steps=true counts it"
        return replace(run, state="lost steps", reason=reason)
    if settings.get("dataset.test_share") == 0 and run.result["test_accuracy"] is None:
        return replace(run, state="untested", reason="it held no rows out for a test")
    try:
        kind = _RESULTS.get(str(run.result.get("objective")), _Result)
        version = kind.model_validate(run.result).results_version
    except ValidationError as error:
        reason = f"its result.json has {_fault(error)}; rerun=true trains it anew"
        return replace(run, state="damaged", reason=reason, result={})
    run = replace(
        run,
        settings=settings | {"results_version": version},
        written_at=(found.folder.path / "result.json").stat().st_mtime,
        command=_without_folders(found.folder.command()),
    )
    with contextlib.suppress(UsageError):  # earlier runs have none, and a report can do without
        run = replace(run, details=read_versioned(found.folder.path / "details.json", 1))
    try:
        curve = {row.step: row for row in map(Evaluation.model_validate, found.folder.metrics())}
    except UsageError as error:
        return replace(run, curve_problem=_without_path(str(error), found).removesuffix("."))
    except ValidationError as error:
        return replace(run, curve_problem=f"its metrics.jsonl has {_fault(error)}")
    if (last := run.result["steps"]) not in curve:
        return replace(run, curve_problem=f"its metrics.jsonl lacks the last step, {last}")
    return replace(run, curve=curve)


def _without_folders(arguments: list[str]) -> str:
    """The page may be shared, so it shows no place on this machine."""
    kept = [x for x in arguments if not re.match(r"\+*(output|data|cache|ledger)_root=", x)]
    short = (re.sub(r"(^|=|file://)[/~][^=,]*/(?=[^/])", r"\1.../", x) for x in kept)
    return shlex.join(["dpkfc", *short]) if arguments else ""


def _without_path(message: str, found: RunState) -> str:
    """The page may be shared, and the run is named beside the message anyway."""
    return message.replace(f"{found.folder.path}/", "its ")


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"a bad {'.'.join(map(str, first['loc'])) or 'row'} ({first['msg'].lower()})"
