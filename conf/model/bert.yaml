# @package _global_
# BERT base, frozen (extra: nlp)
model:
  name: bert
  source: google-bert/bert-base-uncased
trainable: head
physical_batch_size: 64
text:
  tokenizer: ${model.source}
