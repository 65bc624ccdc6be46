"""Move a timm backbone and our head into one timm network, which timm alone can load."""

from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from dpkfc import registry
from dpkfc.data import Data
from dpkfc.extras import require
from dpkfc.models.backbones import Refit, timm_network


class Refitting(BaseModel):
    """What a timm network reads: images of this side, from 0 to 1 and then normalised."""

    side: int
    mean: list[float]
    deviation: list[float]


def is_timm(model: dict[str, Any]) -> bool:
    """Tell whether our builder of timm's backbones makes this model."""
    builder = registry.models[model["name"]]
    return (builder.__module__, builder.__name__) == ("dpkfc.models.backbones", "timm_model")


def timm_classifier(source: str, refitting: Refitting, data: Data) -> nn.Sequential:
    """Build timm's network with its own head, after the step that resizes and normalises."""
    network = timm_network(source, False, data.classes)
    return nn.Sequential(Refit(data, **dict(refitting)), network).eval()


@torch.no_grad()
def as_timm(ours: Any, source: str, data: Data) -> tuple[nn.Module, Refitting] | None:
    """Make the timm network that gives our model's logits, or None if timm's head cannot."""
    refit, backbone = ours.backbone
    wants = require("timm", "vision").data.resolve_model_data_config(backbone)
    refitting = Refitting(side=refit.side, mean=wants["mean"], deviation=wants["std"])
    theirs = timm_classifier(source, refitting, data)
    network, known = theirs[1], backbone.state_dict()
    shapes = {key: x.shape for key, x in network.state_dict().items()}
    network.load_state_dict({k: x for k, x in known.items() if shapes.get(k) == x.shape}, False)
    heads = [
        layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and f"{name}.weight" not in known
    ]
    # timm averages several heads, which read the same features or each a part of them.
    weight, widths = ours.head.weight, [head.weight[0].numel() for head in heads]
    if sum(widths) == weight.shape[1]:
        parts = (len(heads) * weight).split(widths, 1)
    else:
        parts = [weight] * len(heads)
    for head, part in zip(heads, parts, strict=True):
        if head.bias is None or head.weight.numel() != part.numel():
            return None
        head.weight.copy_(part.reshape_as(head.weight))
        head.bias.copy_(ours.head.bias)
    images = torch.randn(2, *data.shape, generator=torch.Generator().manual_seed(0))
    wanted, found = ours(images), theirs(images)
    if found.shape != wanted.shape or (found - wanted).abs().max() > 1e-4 * wanted.abs().max():
        return None
    return network, refitting
