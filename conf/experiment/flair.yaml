# @package _global_
# FLAIR's published DP-FedAvg settings, on a pretrained ResNet-18 with FiLM
defaults:
  - override /dataset: flair
  - override /model: timm
  - override /optimizer: adam
  - override /method: dp_fedavg
  - override /privacy: gaussian

dataset:
  rows_per_user: 512
trainable: film
epsilon: 2.0
delta: 8.4e-6  # users^-1.1
batch_size: 200
steps: 5000
clip: 0.1
lr: 0.1
lr_schedule: constant
optimizer:
  eps: 0.01
fedavg:
  epochs: 2
  batch_size: 16
  lr: 0.01
  quantile: 0.1
