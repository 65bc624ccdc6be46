# @package _global_
# a head on a frozen ResNet-18, from a few examples of each class (extra: vision)
defaults:
  - override /dataset: cifar10
  - override /model: timm
  - override /privacy: gaussian

model:
  side: 128
shots: 25
batch_size: null
epochs: 40
eval_epochs: 10
lr: 6.0  # 0.1 suits method=nonprivate
lr_over_noise: true
clip: 0.1
kfac:
  trace_damping: 0
