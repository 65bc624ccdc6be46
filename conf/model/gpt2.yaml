# @package _global_
# GPT-2, its head tied to its embedding (extra: nlp)
model:
  name: gpt2
  source: openai-community/gpt2
text:
  tokenizer: ${model.source}
