# @package _global_
# PFL-DocVQA's track 2: private for each provider, with its winner's LoRA and rounds
defaults:
  - override /dataset: docvqa
  - override /model: t5
  - override /method: dp_fedavg
  - override /privacy: gaussian

lr: 1.0
lr_schedule: constant
optimizer:
  momentum: 0.0
fedavg:
  optimizer: adam
  lr: 2.0e-4
  batch_size: 10
epsilon: 8.0
clip: 0.5
lora_rank: 16
sites:
  count: 10
  per_round: 2
  rounds: 30
  rate: 0.11  # about 45 of a client's 400 providers
