# @package _global_
# the paper's comparison with AdaDPS, on Fashion-MNIST
defaults:
  - /paper
  - override /dataset: fashion_mnist
  - override /model: cnn
  - override /optimizer: sgd
  - override /privacy: gaussian

epsilon: 2.0
epochs: 15
lr: 1.0e-2
clip: 2.0
