"""Any causal language model of transformers."""

from typing import Annotated, Any

import torch
from torch import nn

from dpkfc.data import Data
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.models.shapes import tokens
from dpkfc.pretrained import cached_revision, from_hub, model_from_hub
from dpkfc.registry import models, option

Source = Annotated[str, option("a causal model's name on the Hugging Face hub, or its folder")]
Pretrained = Annotated[bool, option("use the published weights")]
Revision = Annotated[str | None, option("its commit on the hub; null is the main branch")]
_PRESETS = {"gpt2": ("openai-community/gpt2", 12), "distilgpt2": ("distilbert/distilgpt2", 6)}


@models.register("lm")
def lm(
    data: Data,
    *,
    source: Source,
    revision: Revision = None,
    pretrained: Pretrained = True,
    four_bit: Annotated[bool, option("hold the frozen weights in 4 bits, by bitsandbytes")] = False,
) -> nn.Module:
    """Load a model that writes."""
    settings = from_hub("AutoConfig", source, revision=revision)
    _require_fit(data, source, settings)
    if not pretrained:
        return _untrained(settings)
    options = {"quantization_config": _four_bits()} if four_bit else {}
    kind = "AutoModelForCausalLM"
    model = model_from_hub(kind, source, revision=revision, dtype=torch.float32, **options)
    model.hub_revision = cached_revision(source, revision)
    return _for_training(model)


def _register_preset(name: str, published: str, layers: int) -> None:
    @models.register(name)
    def preset(
        data: Data,
        *,
        source: Source = published,
        revision: Revision = None,
        pretrained: Pretrained = True,
    ) -> nn.Module:
        if pretrained or source != published:
            return lm(data, source=source, revision=revision, pretrained=pretrained)
        settings = require("transformers", "nlp").GPT2Config(n_layer=layers)  # with no download
        _require_fit(data, name, settings)
        return _untrained(settings)


for _name, _preset in _PRESETS.items():
    _register_preset(_name, *_preset)


def revision_of(model: Any) -> str | None:
    """Name the commit of the hub that a model which writes was loaded from, if any."""
    return getattr(model, "hub_revision", None)


def longest_text(settings: Any) -> int:
    """Find the most tokens that a model reads alike, whatever else is in their batch."""
    settings = settings.get_text_config()
    rope = getattr(settings, "rope_parameters", None) or {}
    longest = getattr(settings, "max_position_embeddings", None) or 2**20
    if rope.get("rope_type") == "longrope":  # a longer text changes all of its batch's positions
        return rope.get("original_max_position_embeddings", longest)
    return longest


def _require_fit(data: Data, source: str, settings: Any) -> None:
    transformers = require("transformers", "nlp")
    if type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
        settings.is_encoder_decoder or type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise UsageError(f"{source} is no causal language model. Name one that writes.")
    if data.tokens and data.shape[0] > (longest := longest_text(settings)):
        raise UsageError(f"{source} reads {longest} tokens at most. Set text.length={longest}.")
    own, known = tokens(data, source, next_token=True, longest=2**20), settings.get_text_config()
    if own.vocabulary > known.vocab_size:
        raise UsageError(
            f"{source} has a vocabulary of {known.vocab_size}, not {own.vocabulary}. Use its own "
            "tokenizer, or set dataset.vocabulary for random tokens."
        )


def _untrained(settings: Any) -> nn.Module:
    kind = require("transformers", "nlp").AutoModelForCausalLM
    return _for_training(kind.from_config(settings, dtype=torch.float32))


def _for_training(model: Any) -> nn.Module:
    model.config.use_cache = False
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0  # the noise regularises enough
    return model.train()


def _four_bits() -> Any:
    """Each weight has its own block's scale, so no example affects another, as under 8 bits."""
    require("bitsandbytes", "four-bit")
    settings = require("transformers", "nlp").BitsAndBytesConfig
    return settings(load_in_4bit=True, bnb_4bit_quant_type="nf4")
