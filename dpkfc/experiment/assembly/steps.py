"""The clipping rules and the learning-rate schedules."""

from dpkfc.engine.clipping import Clipping, clipping_of
from dpkfc.experiment.config.builders import build
from dpkfc.experiment.config.schema import Config
from dpkfc.registry import clippings, lr_schedules
from dpkfc.training.loop import LrSchedule

clippings.register("flat")(lambda: "flat")
clippings.register("automatic")(lambda: "automatic")
lr_schedules.register("constant")(lambda: lambda done: 1.0)
lr_schedules.register("hold_then_linear")(lambda: lambda done: min(1.0, 2 * (1 - done)))


def build_clipping(config: Config) -> Clipping:
    """Build a config's clipping rule, with its bound."""
    norm = 1.0 if config.clip == "auto" else config.clip  # no budget depends on it
    return clipping_of(norm, build(config, clippings, config.clipping), config.clipping)


def build_lr_schedule(config: Config, name: str | None = None) -> LrSchedule:
    """Build a config's learning-rate schedule, or the one of this name."""
    return build(config, lr_schedules, name or config.lr_schedule)
