# @package _global_
# GPT-2, its head tied to its embedding (extra: nlp)
model:
  name: gpt2
  source: openai-community/gpt2
physical_batch_size: 16
text:
  tokenizer: ${model.source}
