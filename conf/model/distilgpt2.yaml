# @package _global_
# DistilGPT-2, its head tied to its embedding (extra: nlp)
model:
  name: distilgpt2
  source: distilbert/distilgpt2
text:
  tokenizer: ${model.source}
