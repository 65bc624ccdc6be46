"""Stock models from transformers."""

from typing import Annotated

from torch import nn

from dpkfc.data import Data
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.models.shapes import tokens
from dpkfc.pretrained import from_hub
from dpkfc.registry import models, option


@models.register("small_bert")
def small_bert(
    data: Data,
    *,
    layers: Annotated[int, option("transformer blocks", gt=0)] = 4,
    width: Annotated[int, option("a multiple of 64", gt=0, multiple_of=64)] = 256,
) -> nn.Module:
    ids = tokens(data, "small_bert", next_token=False, longest=512)
    transformers = require("transformers", "nlp")
    config = transformers.BertConfig(
        vocab_size=ids.vocabulary,
        pad_token_id=ids.padding,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_labels=data.classes,
    )
    return transformers.BertForSequenceClassification(config)


@models.register("distilgpt2")
def distilgpt2(
    data: Data, *, pretrained: Annotated[bool, option("download the published weights")] = True
) -> nn.Module:
    ids = tokens(data, "distilgpt2", next_token=True, longest=1024)
    transformers = require("transformers", "nlp")
    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    if ids.vocabulary != config.vocab_size:
        raise UsageError(f"model=distilgpt2 needs dataset.vocabulary={config.vocab_size}")
    if not pretrained:
        return transformers.GPT2LMHeadModel(config)
    return from_hub("GPT2LMHeadModel", "distilbert/distilgpt2", use_cache=False).train()
