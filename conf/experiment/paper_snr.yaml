# @package _global_
# the paper's Figure 1: each layer's signal to noise
defaults:
  - /paper
  - override /dataset: mnist
  - override /model: cnn
  - override /optimizer: adam
  - override /task: analyze
  - override /privacy: gaussian

task:
  kind: snr
epochs: 5
epsilon: 1.0
lr: 1.0e-3
