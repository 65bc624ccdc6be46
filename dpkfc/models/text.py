"""Stock models from transformers."""

from typing import Annotated

from torch import nn

from dpkfc.data import Data
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.models.shapes import tokens
from dpkfc.pretrained import from_hub, model_from_hub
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


def _register_gpt2(name: str, published: str, layers: int) -> None:
    @models.register(name)
    def gpt2(
        data: Data,
        *,
        source: Annotated[str, option("a GPT-2's name on the hub, or its folder")] = published,
        pretrained: Annotated[bool, option("use the published weights")] = True,
    ) -> nn.Module:
        transformers = require("transformers", "nlp")
        config = transformers.GPT2Config(n_layer=layers)  # so that it needs no download
        if source != published:
            config = from_hub("GPT2Config", source)
        config.use_cache = False
        ids = tokens(data, name, next_token=True, longest=config.n_positions)
        if ids.vocabulary != config.vocab_size:
            raise UsageError(
                f"model={name} needs a vocabulary of {config.vocab_size}, not {ids.vocabulary}. "
                "Use its own tokenizer, or set dataset.vocabulary for random tokens."
            )
        if not pretrained:
            return transformers.GPT2LMHeadModel(config)
        return model_from_hub("GPT2LMHeadModel", source, use_cache=False).train()


_register_gpt2("gpt2", "openai-community/gpt2", layers=12)
_register_gpt2("distilgpt2", "distilbert/distilgpt2", layers=6)
