# @package _global_
# DistilBERT, frozen (extra: nlp)
model:
  name: distilbert
  source: distilbert/distilbert-base-uncased
trainable: head
physical_batch_size: 64
text:
  tokenizer: ${model.source}
