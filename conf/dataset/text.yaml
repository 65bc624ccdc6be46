# @package _global_
# your own texts, prompts or chats, for a model that writes (extras: nlp, lora)
dataset:
  name: text
default_model: lm
default_method: dp_sgd
default_optimizer: adam
trainable: lora
epochs: 4
text:
  length: 1024
kfac:
  probes: 128
  zipf: 1.0
