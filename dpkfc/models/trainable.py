"""Choose which parameters of a model train."""

import copy
from collections import Counter
from typing import Any, Literal, TypeAlias, get_args

from torch import nn

from dpkfc.checks import require_choice, require_count
from dpkfc.errors import UsageError
from dpkfc.extras import require

Trainable: TypeAlias = Literal["all", "head", "lora", "bias", "film"]
LORA_SCALE = 2
_LINEAR = ("Linear", "Linear4bit")


def set_trainable(model: nn.Module, trainable: Trainable, *, lora_rank: int = 8) -> None:
    """Choose which parameters of a model train, and freeze the others in place.

    Call it before making the optimizer.

    Args:
        model: the model to change.
        trainable: "all" is every parameter, "head" the classifier, "bias" every bias, "film" the
            scales and shifts of the normalisation layers, and "lora" adapters that peft adds to the
            linear layers (to the convolutions, if there are none). The last three train the head
            too, unless it is tied to an embedding, or is that of a model that writes.
        lora_rank: the rank r of the adapters, which turn a weight W into W + 2 B A, where A has r
            rows and B starts at zero.

    Example:
        >>> import dpkfc
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        >>> dpkfc.set_trainable(model, "bias")
        >>> print(*(name for name, p in model.named_parameters() if p.requires_grad))
        0.bias 2.weight 2.bias
    """
    require_choice("trainable", trainable, get_args(Trainable))
    if trainable == "all":
        model.requires_grad_(True)
        return
    head = head_of(model)
    counts = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    in_head = [p for layer in head for p in layer.parameters()]
    if trainable == "head":
        chosen = in_head
    elif trainable == "bias":
        chosen = [p for name, p in model.named_parameters() if name.endswith("bias")]
    elif trainable == "film":
        norms = [layer for layer in model.modules() if "Norm" in type(layer).__name__]
        chosen = [p for layer in norms for p in layer.parameters(recurse=False)]
    else:
        chosen = _add_adapters(model, head, lora_rank)
    if not chosen:
        raise UsageError(
            f"trainable={trainable} finds nothing to train in this model. Use trainable=all."
        )
    model.requires_grad_(False)
    is_trained = trainable != "head" and getattr(model, "can_generate", bool)()  # its head is
    for parameter in chosen + [p for p in in_head if counts[id(p)] == 1 and not is_trained]:
        parameter.requires_grad_(True)


def without_adapters(model: nn.Module) -> nn.Module:
    """Return the plain model, with any LoRA adapters merged into a copy of its weights."""
    if not hasattr(model, "peft_config"):
        return model
    model = copy.deepcopy(model)
    adapter_type = require("peft.tuners.lora", "lora").LoraLayer
    adapters: list[tuple[str, Any]] = [
        pair for pair in model.named_modules() if isinstance(pair[1], adapter_type)
    ]
    for name, adapter in adapters:
        adapter.merge()
        model.set_submodule(name, adapter.get_base_layer())
    return model


def head_of(model: Any) -> list[nn.Module]:
    """Find the head's layers by timm's or transformers' convention, or take the last linear one."""
    if hasattr(model, "get_classifier"):  # timm
        return [model.get_classifier()]
    if getattr(model, "base_model", model) is not model:  # transformers
        return [layer for layer in model.children() if layer is not model.base_model]
    linear: list[nn.Module] = [x for x in model.modules() if isinstance(x, nn.Linear)]
    return linear[-1:]


def _add_adapters(model: nn.Module, head: list[nn.Module], rank: int) -> list[nn.Parameter]:
    require_count("lora_rank", rank)
    peft = require("peft", "lora")
    in_head = {layer for part in head for layer in part.modules()}
    body = {name: layer for name, layer in model.named_modules() if layer not in in_head}
    # The exact type leaves out MultiheadAttention's projection, whose forward is never called.
    transposed = [name for name, layer in body.items() if type(layer).__name__ == "Conv1D"]
    targets = transposed + [name for name, layer in body.items() if type(layer).__name__ in _LINEAR]
    targets = targets or [
        n for n, layer in body.items() if type(layer) is nn.Conv2d and layer.groups == 1
    ]
    if not targets:
        return []
    pattern = "|".join(name.replace(".", r"\.") for name in targets)  # a list would match suffixes
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        target_modules=pattern,
        fan_in_fan_out=bool(transposed),
    )
    peft.inject_adapter_in_model(config, model)
    return [p for name, p in model.named_parameters() if "lora_" in name]
