# @package _global_
# a small MNIST run for comparing the privacy= mechanisms
defaults:
  - override /dataset: mnist
  - override /model: tanh_cnn

epsilon: 2.0
epochs: 3
