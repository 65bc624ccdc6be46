"""Replace `lr=auto`, `clip=auto` and an open damping by numbers."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn

from dpkfc import registry
from dpkfc.build.methods import build_preconditioner, build_source
from dpkfc.build.objective import objective_of
from dpkfc.build.plan import is_convex, plan_for
from dpkfc.build.sites import noise_factor
from dpkfc.build.steps import build_lr_schedule
from dpkfc.config.schema import Config
from dpkfc.data import Data
from dpkfc.data.own.columns import Columns
from dpkfc.data.own.encoding import table_of
from dpkfc.data.text.words import BagOfWords
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.models.features import Features
from dpkfc.precondition.probes import ProbeSource, PublicData
from dpkfc.training import auto
from dpkfc.training.variational import Variational

_BATCH_VALUES = 2**23  # of the inputs, in one physical batch
_WRITES = ("next_token", "answer")


def with_numbers(config: Config, data: Data, model: nn.Module, features: Features | None) -> Config:
    """Choose the automatic settings for `model`, from the plan and from probes."""
    if _damping_follows_noise(config, data):
        plan = plan_for(config.model_copy(update={"clip": 1.0}), data)
        kfac = config.kfac.model_copy(update={"trace_damping": auto.trace_damping(model, plan)})
        config = config.model_copy(update={"kfac": kfac})
    if "auto" in (config.lr, config.clip):
        config = _chosen(config, data, model, features)
    return config.model_copy(update={"lr": float(config.lr) * config.lr_factor, "lr_factor": 1.0})


def _damping_follows_noise(config: Config, data: Data) -> bool:
    """Sites each have their own noise, and must agree on one preconditioner."""
    is_kronecker = config.method.preconditioner in ("kfac", "private_kfac")
    is_open = config.method.private and is_kronecker and config.kfac.trace_damping is None
    return (
        is_open and (config.lr == "auto" or data.train.users is not None) and not config.has_sites
    )


def _chosen(config: Config, data: Data, model: nn.Module, features: Features | None) -> Config:
    if isinstance(model, Variational) and config.lr != "auto":
        return config.model_copy(update={"clip": float(f"{model.usual_clip * 1.005:.3g}")})
    if config.method.fedavg or data.objective == "density" or isinstance(model, Variational):
        raise UsageError(
            "lr=auto and clip=auto are not for local steps or posteriors. Give numbers."
        )
    subject, agreed = _Subject(config, data, model, features), Ranks.current().from_leader
    if config.clip == "auto":
        clip = auto.rounded(agreed(subject.clip))
        config = config.model_copy(update={"clip": clip, "loss": config.loss or subject.loss()})
    if config.lr == "auto":
        rate = auto.rounded(agreed(partial(subject.rate, config)))
        config = config.model_copy(update={"lr": rate, "lr_over_noise": False})
    if config.batch_size == "auto" and auto.is_linear(model) and not features:
        limit = max(config.physical_batch_size, _BATCH_VALUES // math.prod(data.shape))
        config = config.model_copy(update={"physical_batch_size": limit})
    return config


@dataclass(frozen=True)
class _Subject:
    """The model whose settings are chosen, with what is public of its data."""

    config: Config
    data: Data
    model: nn.Module
    features: Features | None

    def clip(self) -> float:
        if self._has_small_clip:
            return auto.SMALL_CLIP
        is_whole_row = (
            isinstance(self.data.encoder, Columns)
            and self.data.objective != "regression"
            and auto.is_linear(self.model)
        )
        return self._aim.residual * (self._longest() if is_whole_row else self._scale)

    def loss(self) -> str | None:
        """Most texts stay in doubt, and the plain loss would leave half of the clip norm unused."""
        is_words = isinstance(self.data.encoder, BagOfWords) and auto.is_linear(self.model)
        is_binary = (self.data.objective, self.data.classes) == ("classification", 2)
        return "stretched" if is_words and is_binary and self.config.method.private else None

    def rate(self, config: Config) -> float:
        """`config` has a number for its clip norm."""
        optimizer = registry.optimizers.build(config.optimizer, [nn.Parameter(torch.zeros(1))], 1.0)
        if not config.method.private:
            if self._is_deep or "momentum" not in optimizer.param_groups[0]:
                raise UsageError(
                    "lr=auto follows from the noise, and this run has none. Give a number."
                )
            return auto.linear_rate(self._scale, self._aim, auto.Walk(0.0, 1.0), optimizer)
        plan, schedule = plan_for(config, self.data), build_lr_schedule(config)
        sites = noise_factor(config, self.data)
        if not self._has_small_clip:
            walk, aim = auto.Walk.of(plan, schedule, sites), self._aim
            if config.loss == "stretched":  # it weighs an unsure row double
                aim = aim._replace(curvature=2 * aim.curvature)
            return auto.linear_rate(self._scale, aim, walk, optimizer)
        others = dict.fromkeys(_WRITES, auto.WRITING) | {"regression": self._aim.output_noise}
        noise = others.get(self.data.objective, auto.RANKING)
        return auto.small_clip_rate(
            self.model, self._source, noise, plan, schedule, optimizer, sites
        )

    @property
    def _is_deep(self) -> bool:
        is_on_table = self.config.model.name == "mlp" and is_convex(self.config)
        return self.data.objective in _WRITES or not (auto.is_linear(self.model) or is_on_table)

    @property
    def _has_small_clip(self) -> bool:
        """A clip norm that cuts nothing keeps probabilities true, and a small one ranks better."""
        data = self.data
        has_many_classes = data.objective == "classification" and data.classes > 2
        return self._is_deep or (
            has_many_classes and not (data.discovery or table_of(data.encoder))
        )

    @property
    def _aim(self) -> auto.Aim:
        """A regression's outputs lie in [-1, 1], where logits reach several units."""
        objective = objective_of(self.data)
        aim = auto.Aim(objective.residual, 0.4, objective.curvature)
        if self.data.objective == "regression":
            return aim._replace(output_noise=0.1)
        if isinstance(self.data.encoder, BagOfWords):
            # Most words are rare, so the fit lags far behind. And texts share little but the bias,
            # which is half of a row's squared length.
            return aim._replace(output_noise=auto.RANKING, curvature=aim.curvature / 2)
        return aim

    @cached_property
    def _source(self) -> ProbeSource:
        name = "pink" if self.data.probes or math.prod(self.data.shape) > 1 else "white"
        return build_source(self.config, name, self.data, self.features)

    @cached_property
    def _scale(self) -> float:
        """A hidden layer's gradients, and what noise does to it, grow as it trains."""
        return auto.output_scale(self.model, self._source) * (
            1 if auto.is_linear(self.model) else 2
        )

    def _longest(self) -> float:
        """A preconditioner stretches rows that its probes lack, as those with missing cells."""
        config, data, model = self.config, self.data, self.model
        assert isinstance(data.encoder, Columns)
        built, transforms = build_preconditioner(config, data), []
        if built and not (built.releases(1) or built.reads_private_data):
            transforms = built.transforms(
                built.estimate(model, objective_of(data).loss, 0, config.physical_batch_size)
            )
        return auto.output_scale(model, PublicData(data.encoder.long_rows(128)), transforms)
