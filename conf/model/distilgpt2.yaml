# @package _global_
# DistilGPT-2, its head tied to its embedding (extra: nlp)
model:
  name: distilgpt2
  source: distilbert/distilgpt2
physical_batch_size: 16
text:
  tokenizer: ${model.source}
