"""The weights that a run stores. Of a language model with LoRA, those are its adapters alone."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import trainable_parameters
from dpkfc.models.trainable import LORA_SCALE, without_adapters
from dpkfc.training.next_token import is_writer

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"  # as peft has them
_CHANGED: WeakSet[nn.Module] = WeakSet()


def _has_only_adapters(model: nn.Module) -> bool:
    return is_writer(model) and hasattr(model, "peft_config") and model not in _CHANGED


def mark_changed(model: nn.Module) -> None:
    """Note that a model's frozen weights are no longer its source's, so it is stored whole."""
    _CHANGED.add(model)


def continue_adapters(model: nn.Module, weights: Mapping[str, Tensor]) -> bool:
    """Load stored adapters into a model's own, and return False if it has none that they fit."""
    own = stored_weights(model) if _has_only_adapters(model) else {}
    if {n: x.shape for n, x in own.items()} != {n: x.shape for n, x in weights.items()}:
        return False
    for name, parameter in own.items():
        parameter.data.copy_(weights[name])
    return True


def checkpoint_weights(model: nn.Module) -> dict[str, Any]:
    """Return a checkpoint's "model", and the names of its "frozen" weights.

    A language model under LoRA has its base from its source again, so that is left out.
    """
    if _has_only_adapters(model):
        return {"model": {name: p.detach() for name, p in trainable_parameters(model).items()}}
    weights, named = model.state_dict(), model.named_parameters(remove_duplicate=False)
    return {
        "model": weights,
        "frozen": [n for n, p in named if not p.requires_grad and n in weights],
    }


def restore(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load a checkpoint's "model"."""
    is_partial = _has_only_adapters(model) and weights.keys() == trainable_parameters(model).keys()
    model.load_state_dict(weights, strict=not is_partial)


def stored_weights(model: nn.Module) -> Mapping[str, Tensor]:
    """Return the weights of the plain model, or else a language model's adapters."""
    if not _has_only_adapters(model):
        return without_adapters(model).state_dict()
    named = ((name.replace(".default.", "."), p) for name, p in model.named_parameters())
    return {_PREFIX + name: p for name, p in named if name.endswith((_DOWN, _UP))}


def adapted_layers(weights: Mapping[str, Tensor]) -> list[str]:
    """Name the layers that these weights are the adapters of. Whole weights have none."""
    return [x.removeprefix(_PREFIX).removesuffix(_DOWN) for x in weights if x.endswith(_DOWN)]


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load whole weights into a plain model, or add adapters to the weights that it has."""
    if not (layers := adapted_layers(weights)):
        model.load_state_dict(weights)
    for name in layers:
        down, up = (weights[f"{_PREFIX}{name}{end}"] for end in (_DOWN, _UP))
        layer: Any = model.get_submodule(name)
        change = LORA_SCALE * up @ down
        layer.weight += (change if isinstance(layer, nn.Linear) else change.T).to(layer.weight)


def adapter_settings(weights: Mapping[str, Tensor], model_type: str) -> dict[str, Any]:
    """Describe adapters as peft's `adapter_config.json` does."""
    layers = adapted_layers(weights)
    rank = len(weights[f"{_PREFIX}{layers[0]}{_DOWN}"])
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": LORA_SCALE * rank,
        "target_modules": layers,
        "fan_in_fan_out": model_type == "gpt2",
        "inference_mode": True,
    }
