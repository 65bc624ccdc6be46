"""Pretrained networks from timm and transformers, under a new linear head."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from dpkfc.data import Data, Pixels
from dpkfc.engine.batches import Batch
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.independence import evaluating
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.models.classifier import Classifier
from dpkfc.models.shapes import image_shape, tokens
from dpkfc.options import Component
from dpkfc.pretrained import fetched_once, from_hub, model_from_hub
from dpkfc.registry import models, option

Pooling = Literal["mean", "first", "pooled"]
Pretrained = Annotated[bool, option("use the published weights")]
Side = Annotated[int | None, option("images are resized to this; null is the model's own", gt=0)]
SetsSize = Annotated[
    bool,
    option(
        "an image folder is read at this side, unless its own is stated",
        affects=lambda config: config.dataset.name == "image_folder",
    ),
]


class Refit(nn.Module):
    """Resizes and renormalises the data set's images to what the backbone was trained on."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, data: Data, side: int, mean: Sequence[float], deviation: Sequence[float]
    ) -> None:
        super().__init__()
        ours, self.side = data.pixels or Pixels(mean=0, deviation=1), side
        theirs = torch.tensor([mean, deviation])[..., None, None]
        self.register_buffer("scale", ours.deviation / theirs[1])
        self.register_buffer("shift", (ours.mean - theirs[0]) / theirs[1])

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] != len(self.scale):
            images = images.mean(1, keepdim=True)
        shrinks = max(images.shape[2:]) > self.side
        resized = functional.interpolate(images, self.side, mode="bilinear", antialias=shrinks)
        return resized * self.scale + self.shift

    def extra_repr(self) -> str:
        return f"side={self.side}"


class Pooled(nn.Module):
    """Pools the output of a Hugging Face encoder into one vector an example."""

    def __init__(self, encoder: Any, pooling: Pooling) -> None:
        super().__init__()
        self.encoder, self.pooling = encoder, pooling

    def forward(self, batch: Batch) -> Tensor:
        inputs: Any = batch if isinstance(batch, Mapping) else {"pixel_values": batch}
        outputs = self.encoder(**inputs)
        states = outputs.last_hidden_state
        if self.pooling == "pooled":
            if (pooled := getattr(outputs, "pooler_output", None)) is None:
                raise UsageError("this encoder has no pooled output. Set model.pooling=first.")
            return pooled.flatten(1)
        if states.ndim == 4:  # a convolutional map
            states = states.flatten(2).mT
        if self.pooling == "first":
            return states[:, 0]
        if "attention_mask" not in inputs:
            return states.mean(1)
        mask = inputs["attention_mask"][:, :, None]
        return (states * mask).sum(1) / mask.sum(1).clamp(min=1)

    def extra_repr(self) -> str:
        settings = self.encoder.config.to_dict()
        kept = {key: value for key, value in settings.items() if not key.startswith("_")}
        return f"{self.pooling}, {json.dumps(kept, sort_keys=True, default=str)}"


def timm_model(
    data: Data,
    *,
    source: Annotated[str, option("a timm name, timm/NAME, or a folder saved for the hub")],
    pretrained: Pretrained = True,
    side: Side = None,
    sets_size: SetsSize = False,
) -> nn.Module:
    """Build an image classifier from a timm backbone and a new linear head."""
    image_shape(data, source, least_side=1)
    network, wants = _from_timm(source, pretrained)
    refit = Refit(data, side or wants["input_size"][-1], wants["mean"], wants["std"])
    return _with_head(nn.Sequential(refit, network), data, source)


def hub_model(
    data: Data,
    *,
    source: Annotated[str, option("an encoder's name on the Hugging Face hub, or its folder")],
    pooling: Annotated[Pooling, option("over positions")] = "mean",
    pretrained: Pretrained = True,
    side: Side = None,
    sets_size: SetsSize = False,
) -> nn.Module:
    """Build a text or image classifier from a Hugging Face encoder and a new linear head."""
    settings = from_hub("AutoConfig", source)
    reads_text = hasattr(settings, "vocab_size")
    if reads_text:
        longest = getattr(settings, "max_position_embeddings", data.shape[0])
        if tokens(data, source, next_token=False, longest=longest).vocabulary > settings.vocab_size:
            raise UsageError(f"text.tokenizer has more tokens than {source}. Use the model's own.")
    else:
        image_shape(data, source, least_side=1)
    if pretrained:
        unused = "pooler." * (pooling != "pooled")
        encoder = model_from_hub("AutoModel", source, unused, dtype=torch.float32)
    else:
        encoder = require("transformers", "nlp").AutoModel.from_config(
            settings, dtype=torch.float32
        )
    if pooling != "pooled" and hasattr(getattr(encoder, "pooler", None), "dense"):
        encoder.pooler = None  # often untrained, which would tie the cached features to the seed
    backbone: nn.Module = Pooled(encoder, pooling)
    if not reads_text:
        wants = from_hub("AutoImageProcessor", source)
        side = side or _side_of(wants)
        backbone = nn.Sequential(Refit(data, side, wants.image_mean, wants.image_std), backbone)
    return _with_head(backbone, data, source)


for _name in ("timm", "crossvit", "convnext"):
    models.register(_name)(timm_model)
for _name in ("hf", "bert", "distilbert", "roberta"):
    models.register(_name)(hub_model)


def input_side(model: Component) -> int | None:
    """Find the side at which a model wants a folder's images, if it is a backbone that sets one."""
    if not (model.model_extra or {}).get("sets_size"):
        return None
    options = dict(models.options(model))
    return options["side"] or _own_side(models[model.name] is timm_model, options["source"])


@cache
def _own_side(is_timm: bool, source: str) -> int | None:
    if is_timm:
        with torch.random.fork_rng([]):
            return _from_timm(source, pretrained=False)[1]["input_size"][-1]
    reads_text = hasattr(from_hub("AutoConfig", source), "vocab_size")
    return None if reads_text else _side_of(from_hub("AutoImageProcessor", source))


def timm_network(source: str, pretrained: bool, classes: int) -> nn.Module:
    """Build one of timm's networks, by its name or from a folder. For 0 classes it has no head."""
    timm, folder = require("timm", "vision"), os.path.expanduser(source)  # noqa: PTH111
    is_here = os.path.isdir(folder)  # noqa: PTH112
    name = f"local-dir:{folder}" if is_here else source.removeprefix("timm/")
    create = partial(timm.create_model, name, pretrained=pretrained, num_classes=classes)
    return fetched_once(source.removeprefix("timm/"), pretrained, create)


def _from_timm(source: str, pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    """A network without its head, and how it wants its images."""
    timm, network = require("timm", "vision"), timm_network(source, pretrained, 0)
    return network, timm.data.resolve_model_data_config(network)


def _side_of(processor: Any) -> int:
    size = dict(getattr(processor, "crop_size", None) or processor.size)
    return size.get("height") or size["shortest_edge"]


def _with_head(backbone: nn.Module, data: Data, source: str) -> Classifier:
    inputs, _ = synthetic_like(*data.example(), varied=False)
    try:
        with torch.no_grad(), evaluating(backbone):
            width = backbone(inputs).shape[1]
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"{source} cannot encode examples of shape {data.shape} "
            f"({(str(error) or type(error).__name__).splitlines()[0]}). Check that it is an "
            "encoder, and check model.side."
        ) from error
    model = Classifier(backbone, nn.Linear(width, data.classes)).train()
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()  # its published statistics are public, and a batch's are not
    return model
