"""Settings that follow from the noise, and need no look at the data.

With momentum b, expected batch B and schedule h_t, the noise that SGD leaves in one weight has
deviation w = lr / (1 - b) * sigma * clip / B * sqrt(sum h_t^2). Probes show how far such noise
moves the model's outputs, and the rate is the one at which it moves them by a fixed amount.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from dpkfc.engine.batches import count_examples, logits_of, trainable_parameters
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.independence import evaluating
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.uses import Transform
from dpkfc.errors import UsageError
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Streams
from dpkfc.training.loop import LrSchedule
from dpkfc.training.next_token import is_writer
from dpkfc.training.optimizers import AdamBC, DiSK
from dpkfc.training.rehearsal import is_pretrained, tolerated_noise

SMALL_CLIP = 0.1  # below nearly every gradient, where only lr x clip matters
_PROBES = 128
_DAMPING = {"linear": 30, "deep": 10}  # a trace's share, over the noise in the mean gradient
_STABLE_SHARE = 0.5  # of the rate at which training without noise could begin to diverge
_LEAST_NOISE = 0.5  # below this multiplier, the batches' own randomness outweighs the noise
_LONGEST_STEP = 200  # of SGD with a small clip norm, as a multiple of w
_LAGGING_NOISE = 7e-4  # in the mean gradient, past which SGD's fit falls behind
_MOST_HASTE, _MOST_HASTENED = math.sqrt(2), 0.16  # as a factor on w, and as w itself


class Aim(NamedTuple):
    """What a linear model's settings aim at, if its predictions are to be calibrated.

    Attributes:
        residual: the norm of the loss's gradient in the outputs that clipping should let through.
        output_noise: how far the noise of all steps should move an output.
        curvature: the most that the loss curves in the outputs.
    """

    residual: float
    output_noise: float
    curvature: float


# The output noise with a small clip norm, which aims at the likeliest class and not at its chance.
RANKING = 1.0
WRITING = 1.0  # in the likely tokens' logits
# The noise in a writer's LoRA. Random tokens upset such models far more than texts do, so this is
# measured and not rehearsed. So is its floor: texts' gradients point many ways.
_ADAPTER_NOISE, _ADAPTER_LEAST_NOISE = 0.015, 0.15


@dataclass(frozen=True)
class Walk:
    """The random walk that a run's noise makes.

    Attributes:
        step: the deviation in a coordinate of one step's gradient.
        length: that of the sum over all steps, under the schedule, as a multiple of `step`.
    """

    step: float
    length: float

    @classmethod
    def of(
        cls, plan: PrivacyPlan, schedule: LrSchedule, sites: float = 1.0, least_noise: float = 0.0
    ) -> "Walk":
        """Follow a plan's noise, in which a draw may be shared by several steps.

        `sites` is the factor by which they raise the noise's variance.
        """
        steps, floor = plan.schedule.steps, least_noise * plan.clipping.norm
        rates = [schedule(step / steps) for step in range(steps)]
        step = max(math.sqrt(plan.noise_variance * sites), floor)
        # The floor stands for the batches' own randomness, which no later step cancels.
        walk = plan.noise(Streams.create(0)).of_sum(rates) * math.sqrt(sites)
        length = max(walk, floor * math.hypot(*rates)) / step if step else math.hypot(*rates)
        return cls(step / plan.divisor, length)

    def weight_noise(self, optimizer: Optimizer) -> float:
        """Compute w at a learning rate of 1."""
        optimizer = _stepping(optimizer)
        options = optimizer.param_groups[0]
        if isinstance(optimizer, SGD):
            return self.length * self.step * (1 - options["dampening"]) / (1 - options["momentum"])
        if isinstance(optimizer, Adam | AdamW):  # it divides a gradient by its noise
            return self.length
        if isinstance(optimizer, AdamBC):
            return self.length / math.sqrt(options["floor"])
        raise UsageError(
            f"lr=auto knows SGD, Adam, AdamW, AdamBC and DiSK, and not {type(optimizer).__name__}. "
            "Give it a number."
        )


def _stepping(optimizer: Optimizer) -> Optimizer:
    """The optimizer that takes the steps, since DiSK only filters for another."""
    return optimizer.base if isinstance(optimizer, DiSK) else optimizer


def momentum_of(optimizer: Optimizer) -> float:
    """Find how much of its last step an optimizer keeps in the next."""
    options = _stepping(optimizer).param_groups[0]
    return float(options["betas"][0] if "betas" in options else options.get("momentum", 0.0))


def is_linear(model: nn.Module) -> bool:
    """Whether all that trains is one linear layer."""
    trained = {*trainable_parameters(model).values()}
    return any(isinstance(x, nn.Linear) and trained <= {*x.parameters()} for x in model.modules())


def output_scale(
    model: nn.Module, source: ProbeSource, transforms: Sequence[Transform] = ()
) -> float:
    """Measure s: the norm of an output's gradient in the weights, as a root mean square."""
    drawn = [inputs for inputs, _ in source.draw(_PROBES, torch.Generator().manual_seed(0))]
    batches = [(inputs, torch.zeros(count_examples(inputs))) for inputs in drawn]
    with evaluating(model):
        engine = OnePassEngine(
            model, lambda out, _: (x := logits_of(out)).reshape(len(x), -1)[:, 0]
        )
        return float(
            engine.clipped_sum(batches, Clipping(1.0), transforms).norms.square().mean().sqrt()
        )


def linear_rate(scale: float, aim: Aim, walk: Walk, optimizer: Optimizer) -> float:
    """Find the rate at which w s is the intended noise, unless that would be unstable."""
    rate = aim.output_noise / (scale * walk.weight_noise(optimizer) or math.ulp(1))
    if (momentum := optimizer.param_groups[0].get("momentum")) is None:
        return rate
    return min(rate, _STABLE_SHARE * 2 * (1 + momentum) / (aim.curvature * scale**2))


def small_clip_rate(
    model: nn.Module,
    source: ProbeSource,
    output_noise: float,
    plan: PrivacyPlan,
    schedule: LrSchedule,
    optimizer: Optimizer,
    sites: float = 1.0,
) -> float:
    """Find the rate that leaves as much noise in the weights as the outputs tolerate."""
    least = _LEAST_NOISE
    if is_linear(model):
        tolerated = output_noise / output_scale(model, source)
    elif is_writer(model) and all("lora_" in name for name in trainable_parameters(model)):
        tolerated, least = _ADAPTER_NOISE, _ADAPTER_LEAST_NOISE
    else:
        tolerated = tolerated_noise(model, source, output_noise)
        if output_noise == RANKING and not (is_pretrained(model) or is_writer(model)):
            tolerated = _hastened(tolerated, plan, optimizer)
    rate = tolerated / Walk.of(plan, schedule, sites, least).weight_noise(optimizer)
    if (momentum := optimizer.param_groups[0].get("momentum")) is None:
        return rate
    return min(rate, _LONGEST_STEP * tolerated * (1 - momentum) / plan.clipping.norm)


def _hastened(tolerated: float, plan: PrivacyPlan, optimizer: Optimizer) -> float:
    """Let a classifier from scratch bear more noise where its fit lags. The limits are measured."""
    is_adam = isinstance(_stepping(optimizer), Adam | AdamW)
    if is_adam and plan.mechanism.parts > 1:
        return tolerated
    haste = _MOST_HASTE if is_adam else math.sqrt(mean_noise(plan) / _LAGGING_NOISE)
    return max(tolerated, min(tolerated * min(haste, _MOST_HASTE), _MOST_HASTENED))


def trace_damping(model: nn.Module, plan: PrivacyPlan) -> float:
    """Find the damping that keeps DP-KFC from magnifying directions that the noise would drown."""
    return rounded(_DAMPING["linear" if is_linear(model) else "deep"] * mean_noise(plan))


def mean_noise(plan: PrivacyPlan) -> float:
    """The noise in a coordinate of the whole run's mean gradient, over the clip norm: 1 / N mu."""
    walk = Walk.of(plan, lambda done: 1.0)
    return walk.step * walk.length / (plan.schedule.steps * plan.clipping.norm)


def rounded(value: float) -> float:
    """Round coarsely, so that a run that resumes on another machine finds the same."""
    return float(f"{value:.2g}")
