# @package _global_
# DART: put triples into words (extras: nlp, lora)
dataset:
  name: dart
default_model: distilgpt2
trainable: lora
epochs: 5
batch_size: 256
clip: 0.1
lr: ${oc.select:fixed_lr,1.0}  # auto has not been scored here
kfac:
  trace_damping: 0
  probes: 128
  zipf: 1.0
