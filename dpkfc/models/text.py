"""Stock models from transformers."""

from typing import Annotated

from torch import nn

from dpkfc.data import Data
from dpkfc.extras import require
from dpkfc.models.shapes import tokens
from dpkfc.registry import models, option


@models.register("small_bert")
def small_bert(
    data: Data,
    *,
    layers: Annotated[int, option("transformer blocks", gt=0)] = 4,
    width: Annotated[int, option("a multiple of 64", gt=0, multiple_of=64)] = 256,
    dropout: Annotated[float, option("the share that is dropped", ge=0, lt=1)] = 0.1,
) -> nn.Module:
    """Build a small BERT classifier with random weights."""
    ids = tokens(data, "small_bert", next_token=False, longest=512)
    transformers = require("transformers", "nlp")
    config = transformers.BertConfig(
        vocab_size=ids.vocabulary,
        pad_token_id=ids.padding,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        num_labels=data.classes,
    )
    return transformers.BertForSequenceClassification(config)


@models.register("small_llama")
def small_llama(
    data: Data,
    *,
    layers: Annotated[int, option("transformer blocks", gt=0)] = 4,
    width: Annotated[int, option("a multiple of 64", gt=0, multiple_of=64)] = 512,
) -> nn.Module:
    """Build a small Llama with random weights, its head tied to its embedding."""
    ids = tokens(data, "small_llama", next_token=True, longest=2048)
    transformers = require("transformers", "nlp")
    config = transformers.LlamaConfig(
        vocab_size=ids.vocabulary,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)
