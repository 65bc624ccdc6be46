"""Scale and shift a classifier's logits once it is trained, so that its probabilities are true.

Clipping weighs a rare class less than its share, which moves the logits and leaves their order. A
few noisy sums over the training rows find the scale a and the shifts b at which softmax(a z + b)
expects as many of each class as there are, and is right as often as it says.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.batches import IGNORED
from dpkfc.privacy.guarantee import NoisySum

ROUNDS = 14
_SCALED = range(3, 11)  # rounds. Before them a scale would make up for the shifts, which end it.
# Of a row's errors and curvatures in the shifts, and of those in the scale. At their largest they
# have the norms 1.42, 0.39, 1 and 1, so all together stay within 1.
_WEIGHTS, _SHIFT_WEIGHTS = (0.5, 0.8, 0.48, 0.4), (0.66, 0.9, 1e-9, 1e-9)
_DOUBT, _LONGEST_STEP = (1.5, 0.6), (1.5, 0.5)  # of a shift, and of the scale's logarithm

Mean = Callable[[Tensor], Tensor]  # rows' values -> the sum of each unit's bounded mean


def recalibration(
    logits: Tensor, labels: Tensor, total: Mean, sums: NoisySum
) -> tuple[Tensor, Tensor]:
    """Find a of [tasks] and b of [tasks, classes], from logits of [rows, tasks, classes].

    Each of the `ROUNDS` releases has sensitivity 1. A row whose label is `IGNORED`, or whose logits
    are not finite, adds nothing.
    """
    _, tasks, classes = logits.shape
    counts = ((labels != IGNORED) & logits.isfinite().all(2))[..., None]
    logits = logits.double().where(counts, 0)
    truth = functional.one_hot(labels.clamp(min=0), classes).double()
    noise = sums.noise.deviation * math.sqrt(tasks)

    def released(values: Tensor, number: int) -> Tensor:
        bounded = values * counts / values.norm(dim=2, keepdim=True).clamp(min=1)
        sums.add_noise([found := (total(bounded) / math.sqrt(tasks)).contiguous()], number)
        return found * math.sqrt(tasks)

    centre = released(truth, 0).clamp(min=noise + 1).log()  # the logits of the best constant
    scale, shift = logits.new_ones(tasks, 1), logits.new_zeros(tasks, classes)
    of_shift, of_scale = (
        _Filter(x.new_full(x.shape, doubt**2), longest)
        for x, doubt, longest in zip((shift, scale), _DOUBT, _LONGEST_STEP, strict=True)
    )
    sizes = [classes, classes, 1, 1]
    for number in range(1, ROUNDS):
        weights = logits.new_tensor(_WEIGHTS if number in _SCALED else _SHIFT_WEIGHTS)
        weights = weights.repeat_interleave(torch.tensor(sizes))
        found = released(_scores(scale * logits + shift, centre, truth) * weights, number) / weights
        values, noises = (x.split(sizes, -1) for x in (found, noise / weights))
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
