# @package _global_
# PFL-DocVQA's track 1: few bytes, and no privacy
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
noise_multiplier: 0.0
clip: 1.0e+6
lora_rank: 6
sites:
  count: 10
  per_round: 2
  rounds: 10
  bits: 4
