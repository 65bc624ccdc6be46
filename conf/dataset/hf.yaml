# @package _global_
# any labelled texts or images on the Hugging Face hub (extra: nlp)
dataset:
  name: hf
default_model: logreg
batch_size: 256
lr: 4.0
