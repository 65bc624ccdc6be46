"""Everything that a run writes or shows. With several processes, only the first has a recorder."""

import contextlib
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from dpkfc.engine.batches import device_of
from dpkfc.errors import UsageError
from dpkfc.evaluation.noisy import Estimate
from dpkfc.experiment.runs import checkpoint
from dpkfc.experiment.runs.folder import FINISHED, JOURNAL, RunFolder
from dpkfc.experiment.runs.progress import (
    WIDTH,
    Display,
    describe_device,
    describe_metrics,
    no_better_than_a_constant,
    summary,
)
from dpkfc.experiment.runs.tracker import TrackedRun, Tracker
from dpkfc.files import write_json, write_text
from dpkfc.models.adapters import stored_weights
from dpkfc.privacy.ledger.account import Total
from dpkfc.privacy.ledger.journal import Journal, block_from
from dpkfc.privacy.ledger.store import Ledger
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.statement import with_subject
from dpkfc.releases.base import Release
from dpkfc.terminal import say, warn
from dpkfc.training.spending import Spending

_AFTER_THE_LEDGER = (
    "privacy.md",
    "metrics.jsonl",
    checkpoint.LATEST,
    checkpoint.PREVIOUS,
    checkpoint.WEIGHTS,
)


@dataclass
class Recorder:
    """Keeps a run's folder, display and tracker up to date. Its maker holds the folder's lock.

    Attributes:
        open_record: charges and describes the run, and returns what to add to `result`.
        ledger: counts the steps too, so that no copy of the folder can take them again.
    """

    folder: RunFolder
    result: dict[str, Any]
    tracked: TrackedRun
    open_record: Callable[[PrivacyPlan | None], dict[str, Any]]
    ledger: Ledger

    def __post_init__(self) -> None:
        self._is_release = self.result["secure_noise"]
        self._reservation: str | None = None
        self._counted = 0  # the steps that this process knows the ledger to have
        self._spare = range(0)  # the steps that it has claimed and not begun
        self._tracker: Tracker | None = None
        self._display: Display | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.abandon(error)

    def saved_state(self) -> tuple[Any, int]:
        """Read the checkpoint, if any, and the steps that the ledger has charged."""
        folder = self.folder
        state, charged = checkpoint.load_checkpoint(folder.path), folder.charged()
        if not self._is_release:
            return state, 0
        result: dict[str, Any] = {}
        with contextlib.suppress(UsageError):
            result = folder.result() or {}
        # Going on would spend the budget twice, or replace a model that cannot be made again.
        written = [name for name in _AFTER_THE_LEDGER if (folder.path / name).exists()]
        if charged is None and (written or result.get("steps_planned")):
            raise folder.lost(JOURNAL)
        if state is None and checkpoint.WEIGHTS in written:
            raise folder.lost(checkpoint.LATEST)
        if state is not None:
            rows = []
            try:
                rows = [
                    row for row in folder.metrics() if row["step"] <= state["training"]["steps"]
                ]
            except UsageError as error:
                warn(f"{error} Its rows are dropped.")
            state |= {"metrics": rows, "seconds": result.get("seconds", 0.0)}
        if "noisy_scores" in result:
            self.result["noisy_scores"] = result["noisy_scores"]
        self._reservation, own = (charged.reservation, charged.steps) if charged else (None, 0)
        if self._reservation and (shared := self._journal("steps").read()):
            self._counted = shared.steps
        if self._counted > block_from(own, result.get("steps_planned") or 0).stop:
            warn(f"a copy of this run has gone on to step {self._counted}, and spent those steps")
        return state, max(own, self._counted)

    def begin(self, release: Release, metrics: Sequence[Mapping[str, Any]]) -> None:
        """Write the folder's first files, and start the display and the tracker."""
        folder, spending = self.folder, release.spending
        taken, steps = spending.steps_taken, spending.schedule.steps
        folder.create()
        self.result |= self.open_record(release.plan if spending.has_guarantee else None)
        self._reservation = folder.reservation()
        self._state_subject()
        folder.write_metrics(metrics)
        self.update(spending)
        verb = f"resuming at step {taken}" if taken else "training"
        device = describe_device(device_of(release.model))
        line = f"{verb}: {folder.path.name}, {steps} steps on {device}"
        say(line)
        folder.log(line)
        self._tracker = Tracker(self.tracked, folder.path, metrics)
        self._display = Display(steps, taken)

    def before_step(self, step: int, planned: int = 0) -> None:
        """Charge a release run for this step, or for a block of the `planned` ones."""
        if self._is_release:  # on disk before the step has any result that could be
            if step not in self._spare:
                self._claim(block_from(step, planned))
            self._spare = range(step + 1, self._spare.stop)
        if self._display:
            self._display.advance(step + 1)

    def _claim(self, steps: range) -> None:
        if self._reservation and steps.stop > self._counted:
            self._journal("steps").claim(range(max(steps.start, self._counted), steps.stop))
            self._counted = steps.stop
        self.folder.charge(steps.stop, self._reservation)
        self._spare = steps

    def _give_back(self) -> None:
        if spare := self._spare:
            self._spare, self._counted = range(0), spare.start
            if self._reservation:
                self._journal("steps").give_back(spare)
            self.folder.charge(spare.start, self._reservation)

    def _journal(self, purpose: str) -> Journal:
        return self.ledger.journal(str(self._reservation), self.result["run_id"][-10:], purpose)

    def may_release_scores(self) -> bool:
        """Take the run's one release of scores, unless it is made already."""
        return self._journal("scores").begin_step(most=0)

    def may_release_sum(self, number: int) -> bool:
        """Take this sum of the run's calibration, unless a copy or a killed process has."""
        is_counted = self._is_release and self._reservation
        return not is_counted or self._journal("calibration").begin_step(most=number, least=number)

    def add_scores(self, scores: Mapping[str, Estimate]) -> None:
        """Put the noisy scores on record."""
        self.result["noisy_scores"] = {name: x._asdict() for name, x in scores.items()}
        self.folder.write_result(self.result)

    def update(self, spending: Spending, **values: Any) -> None:
        """Rewrite `result.json` with what is spent, and with these values."""
        # A release run may be killed with more charged than this file shows.
        self.result |= _spent(spending, all_charged=self._is_release) | values
        self.folder.write_result(self.result)

    def add_metrics(self, metrics: Sequence[Mapping[str, Any]]) -> None:
        """Record and show the last row of `metrics`, which is new."""
        row = metrics[-1]
        self.result |= {
            key: value
            for key, value in row.items()
            if key.startswith(("test_", "validation_", "total_"))
        }
        self.folder.write_metrics(metrics)
        self.folder.log(f"step {row['step']}  {describe_metrics(row)}")
        assert self._display
        assert self._tracker
        self._display.show(row)
        self._tracker.log(row, len(metrics))

    def save_texts(self, texts: Sequence[Mapping[str, str]]) -> None:
        """Save what the model wrote for the test set."""
        write_text(self.folder.path / "texts.jsonl", "".join(f"{json.dumps(x)}\n" for x in texts))

    def save(self, state: dict[str, Any]) -> None:
        """Write a checkpoint."""
        if self._is_release:  # its checkpoints may be shared, so they hold nothing unnoised
            state = state | {"metrics": [], "seconds": 0.0}
        checkpoint.save_checkpoint(self.folder.path, state)
        self._give_back()

    def save_weights(self, model: nn.Module) -> None:
        """Write the final weights, and put their hash into the statement."""
        digest = checkpoint.save_weights(self.folder.path, stored_weights(model))
        self.result["weights_sha256"] = digest
        self._state_subject()

    def save_details(self, details: Mapping[str, Any]) -> None:
        """Write what the report draws beside the metrics. It is not protected."""
        write_json(self.folder.path / "details.json", {"format_version": 1, **details})

    def _state_subject(self) -> None:
        path, total = self.folder.path / "privacy.md", self.result.get("ledger")
        write_text(
            path, with_subject(path.read_text("utf-8"), self.result, total and Total(**total))
        )

    def complete(self) -> None:
        """Mark the run as finished, and print its summary."""
        status = "complete_with_lost_steps" if self.result["steps_lost"] else "complete"
        self.folder.write_result(self.result | {"status": status})
        self.result["status"] = status
        checkpoint.drop_previous(self.folder.path)
        tracked = self._close()
        say(f"\n{summary(self.result)}\n{'folder':<{WIDTH}} {self.folder.path}")
        if doubt := no_better_than_a_constant(self.result):
            warn(doubt)
        if tracked:
            say(f"{'W&B':<{WIDTH}} {tracked}")

    def abandon(self, error: BaseException) -> None:
        """Record a failure. An interrupted run stays "running", so that it resumes."""
        with contextlib.suppress(UsageError):
            self._give_back()
        if (
            self.folder.path.exists()
            and self.result["steps_planned"]
            and self.result["status"] not in FINISHED
        ):
            if isinstance(error, Exception):
                self.result["status"] = "failed"
                record_failure(self.folder, self.result, error)
            else:
                with contextlib.suppress(UsageError):
                    self.folder.log("interrupted")
        self._close()

    def _close(self) -> str | None:
        if self._display:
            self._display.close()
        return self._tracker.finish(self.result) if self._tracker else None


def _spent(spending: Spending, all_charged: bool) -> dict[str, Any]:
    """What a run has spent. With `all_charged`, epsilon is that of the whole plan."""
    schedule, plan = spending.schedule, spending.plan
    spent = {
        "steps": spending.steps_taken,
        "steps_planned": schedule.steps,
        "sampling_rate": schedule.rate,
    }
    if plan is None:
        return spent
    epsilon, accountant = plan.spent(schedule.steps if all_charged else spending.steps_taken)
    guaranteed = spending.has_guarantee
    return spent | {
        "sampling_rate": None if plan.mechanism.zero_out else schedule.rate,
        "adjacency": plan.guarantee(schedule.steps).adjacency if guaranteed else None,
        "epsilon": epsilon if guaranteed else None,
        "accountant": accountant if guaranteed else None,
        "noise_multiplier": plan.noise_multiplier,
    }


def record_failure(folder: RunFolder, result: Mapping[str, Any], error: Exception) -> None:
    """Mark a run as failed, as far as the disk allows: a full one must not hide the error."""
    message = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    with contextlib.suppress(UsageError):
        folder.create()
        folder.write_result({**result, "status": "failed", "error": message})
    with contextlib.suppress(UsageError):
        folder.log("".join(traceback.format_exception(error)))
