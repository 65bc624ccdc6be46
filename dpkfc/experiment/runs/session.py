"""One stretch of a run, from its start or its checkpoint: when to evaluate, save and stop."""

import time
from typing import Any

import torch
from torch import nn

from dpkfc.engine.batches import device_of
from dpkfc.engine.ranks import Ranks
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.experiment.runs.scoring import Scorer
from dpkfc.experiment.runs.signals import Interrupted
from dpkfc.releases.base import Release
from dpkfc.training.spending import warn_of_lost_steps

_RELEASE_CHECKPOINTS = 25  # at least, so that a kill forfeits at most 4% of the steps


class Session:
    """Evaluates, saves and stops a run around its steps. Only the first rank has a `recorder`."""

    def __init__(
        self, release: Release, scorer: Scorer, recorder: Recorder | None, signals: set[int]
    ) -> None:
        self._release, self._spending = release, release.spending
        self._scorer, self._options = scorer, scorer.options
        self._recorder, self._signals, self._ranks = recorder, signals, Ranks.current()
        self._metrics: list[dict[str, Any]] = []
        self._lost = 0  # steps that were charged, and whose result a hard kill took
        self._started = self._saved_at = time.monotonic()
        self._saved_step = 0

    def run(self, whole_model: nn.Module) -> None:
        """Restore, fit to the end, and save the weights."""
        options, recorder, data = self._options, self._recorder, self._scorer.data
        self._restore()
        if recorder:
            recorder.begin(self._release, self._metrics)
        if options.release:  # a disk without room for a checkpoint then costs no step
            self._save()
        if options.eval_start and not (self._spending.steps_taken or self._metrics):
            self._evaluate()
        fetch = data.fetcher(data.train, device_of(whole_model))
        self._release.may_release_sum = self._may_release_sum
        self._release.fit(fetch, self._before_step, self._after_step)
        if options.release:  # what is paid for reaches the disk before anything else can fail
            self._save()
        if recorder:
            recorder.save_weights(whole_model)
        self._evaluate()
        if not options.release:
            self._save()
        if recorder:
            recorder.complete()

    def _before_step(self) -> None:
        if self._recorder:
            self._recorder.before_step(self._spending.steps_taken, self._spending.schedule.steps)

    def _may_release_sum(self, number: int) -> bool:
        recorder = self._recorder
        return self._ranks.from_leader(lambda: not recorder or recorder.may_release_sum(number))

    def _after_step(self) -> None:
        taken, schedule = self._spending.steps_taken, self._spending.schedule
        if self._recorder and (notes := self._spending.notes()):
            self._recorder.folder.add_round({"step": taken} | notes)
        if taken == schedule.steps:
            return
        stopping = torch.tensor(len(self._signals))
        self._ranks.add_up([stopping])
        is_release, unsaved = self._options.release, taken - self._saved_step
        saves = (
            stopping
            or self._spending.made_release
            or time.monotonic() - self._saved_at >= self._options.checkpoint_seconds
            or (is_release and unsaved >= schedule.steps // _RELEASE_CHECKPOINTS)
        )
        if saves and is_release:
            self._save()
        if taken % schedule.steps_in(self._options.eval_epochs) == 0:
            self._evaluate()
        if saves and not is_release:  # with the new metrics, so that a resumed run has them
            self._save()
        if stopping:
            raise Interrupted(set().union(*self._ranks.gather(self._signals)))

    def _restore(self) -> None:
        spending, recorder = self._spending, self._recorder
        state, charged = self._ranks.from_leader(
            lambda: recorder.saved_state() if recorder else (None, 0)
        )
        if state is not None:
            self._release.load_state_dict(state)
            # The closing evaluation is taken again.
            self._metrics = [x for x in state["metrics"] if x["step"] < spending.schedule.steps]
            self._started -= state["seconds"]
            self._lost = state["steps_lost"]
        self._release.forfeit_until(charged)
        lost = spending.steps_taken - (state["training"]["steps"] if state else 0)
        warn_of_lost_steps(lost)
        self._lost += lost
        if recorder:
            recorder.result["steps_lost"] = self._lost

    def _save(self) -> None:
        self._saved_at, self._saved_step = time.monotonic(), self._spending.steps_taken
        if self._recorder:
            seconds = self._saved_at - self._started
            progress = {"metrics": self._metrics, "seconds": seconds, "steps_lost": self._lost}
            self._recorder.save(self._release.state_dict() | progress)
            self._recorder.update(self._spending, seconds=seconds)

    def _evaluate(self) -> None:
        self._metrics.append(self._scorer.row(self._release, self._recorder))
        if self._recorder:
            self._recorder.add_metrics(self._metrics)
            self._recorder.update(self._spending, seconds=time.monotonic() - self._started)
