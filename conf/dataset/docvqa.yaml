# @package _global_
# PFL-DocVQA: questions about invoices, by provider (extras: nlp, lora)
dataset:
  name: docvqa
default_model: t5
trainable: lora
epochs: 5
batch_size: 64
clip: 0.1
lr: ${oc.select:fixed_lr,1.0}  # auto has not been scored here
kfac:
  probes: 64
