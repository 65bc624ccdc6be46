# @package _global_
# any labelled texts or images on the Hugging Face hub (extra: nlp)
dataset:
  name: hf
default_model: logreg
