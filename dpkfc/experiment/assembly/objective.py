"""The objective that a data set declares, and how a run scores by it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpkfc.data import Data
from dpkfc.engine.batches import LossFn, logits_of
from dpkfc.errors import UsageError
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.experiment.config.builders import build
from dpkfc.experiment.config.schema import Config
from dpkfc.registry import losses, metrics
from dpkfc.releases.posterior.variational import Variational
from dpkfc.training.objectives import OBJECTIVES, Objective


def objective_of(data: Data) -> Objective:
    """Make the objective of a data set."""
    return OBJECTIVES[data.objective](data.classes, data.class_names is not None, data.target_range)


def build_loss(config: Config, data: Data, model: object = None) -> LossFn:
    """Build the loss that a run minimises. Its metrics always use the objective's own."""
    if isinstance(model, Variational):
        return model.loss
    return build(config, losses, config.loss, data) if config.loss else objective_of(data).loss


losses.register("plain")(lambda data: objective_of(data).loss)


@losses.register("stretched")
def stretched(data: Data) -> LossFn:
    """Weight the cross-entropy of two classes, so that an unsure row uses the whole clip norm."""
    if (data.objective, data.classes) != ("classification", 2):
        raise UsageError("loss=stretched is for two classes. Leave it out.")
    plain = objective_of(data).loss

    def loss(outputs: Any, targets: Any) -> Tensor:
        # The residual is at most the larger chance, whichever the label. Since the weight does not
        # depend on the label, the true chances still make the expected gradient zero.
        return plain(outputs, targets) / logits_of(outputs).detach().softmax(1).amax(1)

    return loss


def autocast_of(config: Config) -> torch.dtype | None:
    """Find the type that the model computes in, or None for its own."""
    return torch.bfloat16 if config.precision == "bfloat16" else None


def evaluator_of(config: Config, data: Data) -> Evaluator:
    """Make what scores a model on this data's rows."""
    objective = objective_of(data)
    if config.metrics and data.objective in ("next_token", "answer"):
        raise UsageError("metrics need all outputs at once, too many for texts. Leave them out.")
    if taken := {*config.metrics} & {*objective.names}:
        raise UsageError(f"the metric {min(taken)} is built in. Register yours under another name.")
    own = {name: build(config, metrics, name, data) for name in config.metrics}
    # After the check, so that a plugin whose classes have no names may keep an `auc` of its own.
    if data.objective in ("classification", "multilabel"):
        objective = replace(objective, is_detailed=True)
    return Evaluator(objective, config.physical_batch_size, autocast_of(config), own)
