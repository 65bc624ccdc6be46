# @package _global_
# the record on Fashion-MNIST without public data: a linear head on wavelet features
defaults:
  - override /dataset: fashion_mnist
  - override /model: wavelet_linear
  - override /method: dp_kfac_private
  - override /privacy: gaussian

epsilon: 2.4
batch_size: 8192
physical_batch_size: 1024
epochs: 30
eval_epochs: 5
clip: 0.03
lr: 90.0
lr_over_noise: true
kfac:
  trace_damping: 0
