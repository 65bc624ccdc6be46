# @package _global_
# E2E: describe a restaurant from its attributes (extras: nlp, lora)
dataset:
  name: e2e
default_model: distilgpt2
default_method: dp_sgd
default_optimizer: adam
trainable: lora
epochs: 4
kfac:
  probes: 128
  zipf: 1.0
