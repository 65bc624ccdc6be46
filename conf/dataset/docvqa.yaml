# @package _global_
# PFL-DocVQA: questions about invoices, by provider (extras: nlp, lora)
dataset:
  name: docvqa
default_model: t5
trainable: lora
epochs: 5
batch_size: 64
kfac:
  probes: 64
