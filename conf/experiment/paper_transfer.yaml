# @package _global_
# the paper's transfer table; dataset and public choose the pair
defaults:
  - /paper
  - override /dataset: fashion_mnist
  - override /model: cnn
  - override /optimizer: sgd
  - override /privacy: gaussian

rgb: true
epsilon: 2.0
epochs: 10
lr: 5.0e-3
clip: 0.5
kfac:
  probes: 12800
  refresh_epochs: null
