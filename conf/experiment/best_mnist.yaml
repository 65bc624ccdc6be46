# @package _global_
# a linear head on scattering features of MNIST, for epsilon 0.5 to 8
defaults:
  - override /dataset: mnist
  - override /model: scatter_linear
  - override /method: dp_kfac_private
  - override /privacy: gaussian

epsilon: 2.4
batch_size: 8192
epochs: 30
eval_epochs: 5
lr: 30.0
lr_over_noise: true
clip: 0.1
kfac:
  trace_damping: 0
