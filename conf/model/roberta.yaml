# @package _global_
# RoBERTa base, frozen (extra: nlp)
model:
  name: roberta
  source: FacebookAI/roberta-base
trainable: head
physical_batch_size: 64
text:
  tokenizer: ${model.source}
