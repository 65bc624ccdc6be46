# @package _global_
# an untrained BERT, 4 layers of width 256 (extra: nlp)
model:
  name: small_bert
