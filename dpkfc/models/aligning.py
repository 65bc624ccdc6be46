"""Start a language model's LoRA from the directions in which its layers' inputs vary most.

Paischer et al. (arXiv 2410.07170) take those from the training rows. Probes show them at no cost.
"""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import device_of
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import seeded
from dpkfc.errors import UsageError
from dpkfc.precondition.moments import Moment
from dpkfc.training.next_token import is_writer

_PROBES, _LENGTH, _AT_ONCE = 64, 48, 16
_GAIN = 3  # the size of what A gives over that of what it reads, which peft starts at 0.58


def has_new_adapters(model: nn.Module) -> bool:
    """Tell whether a model has LoRA adapters, none of which has been trained."""
    ups = [x for name, x in model.named_parameters() if ".lora_B." in name]
    return bool(ups) and not any(x.any() for x in ups)


@torch.no_grad()
def align_adapters(model: Any, seed: int = 0) -> None:
    """Turn a causal language model's new LoRA adapters towards what their layers read, in place.

    Each A becomes the leading principal directions of its inputs on random tokens. B is zero, so
    the model's outputs stay the same. This reads no private row. The launcher does it by itself.

    Example:
        >>> import dpkfc, transformers
        >>> sizes = {"vocab_size": 50, "n_layer": 1, "n_embd": 32, "n_head": 2}
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        >>> dpkfc.set_trainable(model, "lora")
        >>> dpkfc.align_adapters(model)
    """
    if not (is_writer(model) and has_new_adapters(model)):
        raise UsageError(
            "align_adapters needs a causal language model with untrained LoRA adapters"
        )
    downs = [x for name, x in model.named_modules() if ".lora_A." in name and type(x) is nn.Linear]
    settings = model.config.get_text_config()
    length = min(_LENGTH, getattr(settings, "max_position_embeddings", None) or _LENGTH)
    # A tokenizer numbers its tokens roughly by how common they are.
    weights = 1 / torch.arange(1, settings.vocab_size + 1.0)
    chance = torch.Generator().manual_seed(seed)
    probes = weights.multinomial(_PROBES * length, True, generator=chance).view(_PROBES, length)
    with seeded(seed, device_of(model)), evaluating(model), contextlib.ExitStack() as hooks:
        moments = {x: Moment(x.in_features, max(32, 2 * x.out_features)) for x in downs}
        for layer, moment in moments.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(_add, moment)))
        for ids in probes.to(device_of(model)).split(_AT_ONCE):
            model.get_decoder()(input_ids=ids, use_cache=False)
    for layer, moment in moments.items():
        # An expert that no probe reaches, or directions past their rank, stay random.
        if (spectrum := moment.spectrum()) and (known := spectrum.vectors.shape[1]):
            rank = min(layer.out_features, known)
            values, vectors = spectrum.values[:known][-rank:], spectrum.vectors[:, -rank:]
            gain = _GAIN * float((spectrum.values.mean() / values.mean()).sqrt())
            layer.weight[:rank] = (gain * vectors.T).to(layer.weight)


def _add(moment: Moment, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
    """A text's first position holds activations far larger than any other's, so it is left out."""
    rows = args[0][:, 1:] if args[0].ndim == 3 else args[0]
    moment.add(rows.flatten(0, -2).float())
