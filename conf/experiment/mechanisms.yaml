# @package _global_
# a small MNIST run for comparing the privacy= mechanisms
defaults:
  - override /dataset: mnist
  - override /model: tanh_cnn
  - override /privacy: gaussian

epsilon: 2.0
epochs: 3
clip: 0.1
batch_size: 1024
lr: 6.0
kfac:
  trace_damping: 0
