# @package _global_
# any causal language model of transformers, with LoRA (extras: nlp, lora)
model:
  name: lm
  source: ???
trainable: lora
text:
  tokenizer: ${model.source}
