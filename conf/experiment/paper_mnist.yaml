# @package _global_
# the DP-KFC paper's MNIST table
defaults:
  - /paper
  - override /dataset: mnist
  - override /model: cnn
  - override /optimizer: adam
  - override /privacy: gaussian

epochs: 5
lr: 1.0e-3
