"""Scale and shift a classifier's logits once it is trained, so that its probabilities are true.

Clipping weighs a rare class less than its share, which moves the logits and leaves their order. A
few noisy sums over the training rows find the scale a and the shifts b at which softmax(a z + b)
expects as many of each class as there are, and is right as often as it says.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.batches import IGNORED

ROUNDS = 14
_SCALED = range(3, 11)  # rounds. Before them a scale would make up for the shifts, which end it.
# Of a row's errors and curvatures in the shifts, and of those in the scale. At their largest they
# have the norms 1.42, 0.39, 1 and 1, so all together stay within 1.
_WEIGHTS, _SHIFT_WEIGHTS = (0.5, 0.8, 0.48, 0.4), (0.66, 0.9, 1e-9, 1e-9)
_DOUBT, _LONGEST_STEP = (1.5, 0.6), (1.5, 0.5)  # of a shift, and of the scale's logarithm


class Question(NamedTuple):
    """Asks for the noisy sum `number`, at a scale of [tasks, 1] and shifts of [tasks, classes].

    Attributes:
        centre: the logits of the best constant, about which the scale turns.
    """

    number: int
    scale: Tensor
    shift: Tensor
    centre: Tensor

    @property
    def weights(self) -> Tensor:
        """What a row's values are multiplied by. The first sum only counts the classes."""
        classes = self.shift.shape[1]
        if not self.number:
            return self.shift.new_ones(classes)
        weights = self.shift.new_tensor(_WEIGHTS if self.number in _SCALED else _SHIFT_WEIGHTS)
        return weights.repeat_interleave(torch.tensor([classes, classes, 1, 1]))

    @classmethod
    def first(cls, tasks: int, classes: int) -> "Question":
        """Make the question that begins a calibration."""
        zeros = torch.zeros(tasks, classes, dtype=torch.float64)
        return cls(0, zeros.new_ones(tasks, 1), zeros, zeros)

    def terms(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute each row's term, of norm at most 1, from logits of [rows, tasks, classes].

        A row whose label is `IGNORED`, or whose logits are not finite, adds nothing.
        """
        counts = ((labels != IGNORED) & logits.isfinite().all(2))[..., None]
        values = functional.one_hot(labels.clamp(min=0), logits.shape[2]).double()
        if self.number:
            moved = self.scale * logits.double().where(counts, 0) + self.shift
            values = _scores(moved, self.centre, values) * self.weights
        norms = values.norm(dim=2, keepdim=True).clamp(min=1) * math.sqrt(len(self.scale))
        return values * counts / norms


# Gives the noisy sum of a question's terms and its noise's deviation, or None if it is lost.
Ask = Callable[[Question], tuple[Tensor, float] | None]


def recalibration(ask: Ask, tasks: int, classes: int) -> tuple[Tensor, Tensor]:
    """Find a of [tasks] and b of [tasks, classes], from `ROUNDS` noisy sums."""
    _, scale, shift, centre = Question.first(tasks, classes)
    of_shift, of_scale = (
        _Filter(x.new_full(x.shape, doubt**2), longest)
        for x, doubt, longest in zip((shift, scale), _DOUBT, _LONGEST_STEP, strict=True)
    )
    for number in range(ROUNDS):
        question = Question(number, scale, shift, centre)
        if (answer := ask(question)) is None:
            continue
        found, noise = (x * math.sqrt(tasks) / question.weights for x in answer)
        if not number:
            centre = found.maximum(noise + 1).log()
            continue
        values, noises = (x.split([classes, classes, 1, 1], -1) for x in (found, noise))
        # All shifts move at once, and one class gains what the others lose.
        error = values[0] - values[0].mean(1, keepdim=True)
        shift = shift + of_shift.step(error, values[1] * classes / (classes - 1), *noises[:2])
        if number in _SCALED:
            change = of_scale.step(*values[2:], *noises[2:])
            scale, shift = scale * change.exp(), centre + (shift - centre) * change.exp()
            of_shift.unsettle(change / 2)
    return scale[:, 0], shift - shift.mean(1, keepdim=True)


def _scores(logits: Tensor, centre: Tensor, truth: Tensor) -> Tensor:
    """Each row's errors and curvatures, as [rows, tasks, 2 classes + 2]."""
    chances, evidence = logits.softmax(2), logits - centre
    evidence = evidence - (chances * evidence).sum(2, keepdim=True)
    # A weight that ignores the label bounds the error, and leaves true chances as its root.
    bounded = evidence / (evidence.amax(2) - evidence.amin(2)).clamp(min=1)[..., None]
    in_scale = (truth * bounded).sum(2), (chances * bounded * evidence).sum(2).clamp(max=1)
    parts = truth - chances, chances * (1 - chances), torch.stack(in_scale, 2)
    return torch.cat(parts, 2).nan_to_num(0, 0, 0)


class _Filter:
    """Takes Newton's steps as a Kalman filter does, so that they shrink as the noise outweighs."""

    def __init__(self, variance: Tensor, longest: float) -> None:
        self._variance, self._longest = variance, longest

    def step(self, error: Tensor, curvature: Tensor, noise: Tensor, its_noise: Tensor) -> Tensor:
        curvature = curvature.maximum(its_noise).maximum(error.abs() / self._longest) + 1
        expected = self._variance * curvature**2 + noise**2 + 1e-12
        step = self._variance * curvature * error / expected
        self._variance = self._variance * noise**2 / expected
        self.unsettle(step / 2)  # a long step was made with the wrong curvature
        return step

    def unsettle(self, deviation: Tensor) -> None:
        self._variance = self._variance + deviation**2 + 1e-6
