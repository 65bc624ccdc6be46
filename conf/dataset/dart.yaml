# @package _global_
# DART: put triples into words (extras: nlp, lora)
dataset:
  name: dart
default_model: distilgpt2
default_method: dp_sgd
default_optimizer: adam
trainable: lora
epochs: 4
kfac:
  probes: 128
  zipf: 1.0
