# @package _global_
# E2E: describe a restaurant from its attributes (extras: nlp, lora)
dataset:
  name: e2e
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
