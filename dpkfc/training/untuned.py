"""The one rule for `clip=auto` and `lr=auto`, from a model, probes and public facts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from dpkfc.engine.batches import Batch, count_examples, is_sharded
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.precondition.probes import PinkNoise, ProbeSource, PublicData, WhiteNoise
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.training import auto
from dpkfc.training.loop import LrSchedule
from dpkfc.training.objectives import Classification, NextToken, Objective, Regression

_CALIBRATED_CLIP = 0.3  # of the norm that cuts nothing
_PLAIN_RATES = {"momentum": 0.1, "adaptive": 0.003}  # of a network without noise


@dataclass(frozen=True)
class Untuned:
    """Chooses a model's clip norm and rate. All ranks get those of the first.

    Attributes:
        probes: makes the source of probes, if they are needed.
        objective: None if it is unknown, and then the model's outputs stand for it.
        inputs: "table" for encoded columns, "curves" if the model adds waves to them, and "words"
            for a bag of words.
        longest: measures an output's gradient on the longest rows that a table can hold.
        weight: the units' mean weight. Below 1 the loss is flatter, and the signal weaker.
        is_calibrated: whether a last calibration undoes the bias of a lower clip norm.
    """

    model: nn.Module
    probes: Callable[[], ProbeSource]
    objective: Objective | None = None
    inputs: Literal["table", "curves", "words", "other"] = "other"
    longest: Callable[[], float] | None = None
    weight: float = 1.0
    is_calibrated: bool = False

    @property
    def is_convex(self) -> bool:
        """Whether the model is linear, or one on a table that is treated as such."""
        return self.inputs == "table" or auto.is_linear(self.model)

    def clip(self) -> float:
        """Choose the clip norm."""
        return Ranks.current().from_leader(lambda: auto.rounded(self._clip()))

    def loss(self) -> str | None:
        """Name the loss to train on, if it is not the objective's own.

        Most texts stay in doubt, and the plain loss would leave half of the clip norm unused.
        """
        is_binary = isinstance(self.objective, Classification) and self.objective.classes == 2
        is_words = self.inputs == "words" and auto.is_linear(self.model)
        return "stretched" if is_words and is_binary else None

    def rate(
        self,
        optimizer: Optimizer,
        plan: PrivacyPlan | None,
        schedule: LrSchedule = lambda done: 1.0,
        sites: float = 1.0,
        loss: str | None = None,
    ) -> float:
        """Choose the rate. `plan` is None without noise, and `sites` multiplies its variance."""

        def choose() -> float:
            residual, noise, curvature = self._aim
            aim = auto.Aim(residual, noise * self.weight, curvature * self.weight)
            if plan and self.inputs == "curves":  # waves point many ways, so none is as steep
                aim = aim._replace(curvature=0.6 * aim.curvature)
            if loss == "stretched":  # it weighs an unsure row double
                aim = aim._replace(curvature=2 * aim.curvature)
            if plan is None:
                kind = "momentum" if "momentum" in optimizer.param_groups[0] else "adaptive"
                if kind == "adaptive" or not self.is_convex:
                    return _PLAIN_RATES[kind]
                return auto.linear_rate(self._scale, aim, auto.Walk(0.0, 1.0), optimizer)
            if not self._has_small_clip:
                walk = auto.Walk.of(plan, schedule, sites)
                return auto.linear_rate(self._scale, aim, walk, optimizer)
            arguments = self._source, self._output_noise, plan, schedule, optimizer, sites
            return auto.small_clip_rate(self.model, *arguments)

        return Ranks.current().from_leader(lambda: auto.rounded(choose()))

    def _clip(self) -> float:
        if self._has_small_clip:
            return auto.SMALL_CLIP
        if self.longest and auto.is_linear(self.model) and not self._is_number:
            return self._aim.residual * self.longest()
        return self._aim.residual * self._scale * (_CALIBRATED_CLIP if self.is_calibrated else 1)

    @cached_property
    def _objective(self) -> Objective | None:
        """It stays unknown for a lone output, which may be a logit or a number."""
        outputs = getattr(_layers(self.model)[-1], "out_features", 3)
        if self.objective or outputs == 1:
            return self.objective
        writes = getattr(self.model, "can_generate", bool)()
        return NextToken(outputs) if writes else Classification(outputs)

    @property
    def _is_number(self) -> bool:
        return isinstance(self._objective, Regression)

    @property
    def _has_small_clip(self) -> bool:
        """A clip norm that cuts nothing keeps probabilities true, and a small one ranks better."""
        objective = self._objective
        if isinstance(objective, NextToken) or not self.is_convex:
            return True
        has_many_classes = isinstance(objective, Classification) and objective.classes > 2
        return has_many_classes and self.inputs not in ("table", "curves")

    @property
    def _aim(self) -> auto.Aim:
        """A regression's outputs lie in [-1, 1], where logits reach several units."""
        if (objective := self._objective) is None:  # between a logit's and a number's
            return auto.Aim(1.0, 0.2, 1.0)
        aim = auto.Aim(objective.residual, 0.4, objective.curvature)
        if self._is_number:
            aim = aim._replace(output_noise=0.1)
        if self.inputs == "curves":  # the finer waves are small, so their fit lags
            return aim._replace(output_noise=aim.output_noise * (2.5 if self._is_number else 2))
        if self.inputs == "words" and not self._is_number:
            # Most words are rare, so the fit lags far behind. And texts share little but the bias,
            # which is half of a row's squared length.
            return aim._replace(output_noise=auto.RANKING, curvature=aim.curvature / 2)
        return aim

    @property
    def _output_noise(self) -> float:
        """How far the noise may move an output under a small clip norm."""
        if isinstance(self._objective, NextToken):
            return auto.WRITING
        is_ranked = self._objective is not None and not self._is_number
        return auto.RANKING if is_ranked else self._aim.output_noise

    @cached_property
    def _scale(self) -> float:
        """A hidden layer's gradients, and what noise does to it, grow as it trains."""
        growth = 1 if auto.is_linear(self.model) else 2
        return auto.output_scale(self.model, self._source) * growth

    @cached_property
    def _source(self) -> ProbeSource:
        return self.probes()


def probes_at_hand(
    model: nn.Module, preconditioner: Preconditioner | None, example: tuple[Batch, Batch] | None
) -> ProbeSource:
    """Find probes among what a call from Python has brought."""
    if is_sharded(model):
        raise UsageError("auto and calibrate do not work under FSDP2. Give lr and clip numbers.")
    if preconditioner and not preconditioner.reads_private_data:
        return preconditioner.source
    if example and count_examples(*example):
        return PublicData(example[0])
    if example and isinstance(inputs := example[0], Tensor) and inputs.is_floating_point():
        return (PinkNoise if inputs.ndim > 2 else WhiteNoise)(inputs.shape[1:])
    if isinstance(first := _layers(model)[0], nn.Linear):
        return WhiteNoise((first.in_features,))
    raise UsageError(
        "lr='auto', clip='auto' and calibrate need probes. Give a preconditioner, or a few public "
        "or made-up rows as example=(inputs, targets)."
    )


def _layers(model: nn.Module) -> list[nn.Module]:
    return [x for x in model.modules() if next(x.parameters(False), None) is not None]
