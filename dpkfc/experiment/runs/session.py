"""One stretch of a run, from its start or its checkpoint: when to evaluate, save and stop."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.experiment.runs.scoring import Scorer
from dpkfc.experiment.runs.signals import Interrupted
from dpkfc.training.loop import Hook
from dpkfc.training.steps import Training

_RELEASE_CHECKPOINTS = 25  # at least, so that a kill forfeits at most 4% of the steps


class Session:
    """Evaluates, saves and stops a run around its steps. Only the first rank has a `recorder`."""

    def __init__(
        self, training: Training, scorer: Scorer, recorder: Recorder | None, signals: set[int]
    ) -> None:
        self._training, self._scorer, self._options = training, scorer, scorer.options
        self._recorder, self._signals, self._ranks = recorder, signals, Ranks.current()
        self._metrics: list[dict[str, Any]] = []
        self._lost = 0  # steps that were charged, and whose result a hard kill took
        self._started = self._saved_at = time.monotonic()
        self._saved_step = 0

    def run(self, fit: Callable[[Hook, Hook], None], whole_model: nn.Module) -> None:
        """Restore, train to the end with `fit(before_step, after_step)`, and save the weights."""
        options, training, recorder = self._options, self._training, self._recorder
        self._restore()
        if recorder:
            recorder.begin(training, self._metrics)
        if options.release:  # a disk without room for a checkpoint then costs no step
            self._save()
        if options.eval_start and not (training.steps_taken or self._metrics):
            self._evaluate()
        fit(self._before_step, self._after_step)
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
            self._recorder.before_step(self._training.steps_taken)

    def _after_step(self) -> None:
        training = self._training
        if self._recorder and (notes := training.gradient.notes()):
            self._recorder.folder.add_round({"step": training.steps_taken} | notes)
        if training.steps_taken == training.steps:
            return
        stopping = torch.tensor(len(self._signals))
        self._ranks.add_up([stopping])
        is_release, unsaved = self._options.release, training.steps_taken - self._saved_step
        saves = (
            stopping
            or training.gradient.made_release
            or time.monotonic() - self._saved_at >= self._options.checkpoint_seconds
            or (is_release and unsaved >= training.steps // _RELEASE_CHECKPOINTS)
        )
        if saves and is_release:
            self._save()
        if training.steps_taken % training.schedule.steps_in(self._options.eval_epochs) == 0:
            self._evaluate()
        if saves and not is_release:  # with the new metrics, so that a resumed run has them
            self._save()
        if stopping:
            raise Interrupted(set().union(*self._ranks.gather(self._signals)))

    def _restore(self) -> None:
        training, recorder = self._training, self._recorder
        state, charged = self._ranks.from_leader(
            lambda: recorder.saved_state() if recorder else (None, 0)
        )
        if state is not None:
            training.load_state_dict(state["training"])
            try:
                training.model.load_state_dict(state["model"])
                training.optimizer.load_state_dict(state["optimizer"])
            except (RuntimeError, ValueError):
                raise UsageError(
                    "the checkpoint does not fit the model, whose code must have changed. Change "
                    "it back, or add rerun=true to set this run aside and start anew."
                ) from None
            # The closing evaluation is taken again.
            self._metrics = [row for row in state["metrics"] if row["step"] < training.steps]
            self._started -= state["seconds"]
            self._lost = state["steps_lost"]
        training.forfeit_until(charged)
        if lost := training.steps_taken - (state["training"]["steps"] if state else 0):
            warnings.warn(
                f"{lost} steps were lost to an interruption, and stay charged", stacklevel=2
            )
            self._lost += lost
        if recorder:
            recorder.result["steps_lost"] = self._lost

    def _save(self) -> None:
        training, self._saved_at = self._training, time.monotonic()
        self._saved_step = training.steps_taken
        if self._recorder:
            seconds = self._saved_at - self._started
            self._recorder.save(
                {
                    "model": training.model.state_dict(),
                    "optimizer": training.optimizer.state_dict(),
                    "training": training.state_dict(),
                    "metrics": self._metrics,
                    "seconds": seconds,
                    "steps_lost": self._lost,
                }
            )
            self._recorder.update(training, seconds=seconds)

    def _evaluate(self) -> None:
        self._metrics.append(self._scorer.row(self._training, self._recorder))
        if self._recorder:
            self._recorder.add_metrics(self._metrics)
            self._recorder.update(self._training, seconds=time.monotonic() - self._started)
