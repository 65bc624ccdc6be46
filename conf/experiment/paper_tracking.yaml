# @package _global_
# the paper's Figure 3: how each source's factors follow the private ones
defaults:
  - /paper
  - override /dataset: mnist
  - override /model: cnn
  - override /optimizer: adam
  - override /task: analyze
  - override /privacy: gaussian

task:
  kind: tracking
  mismatched: photo_patches
epochs: 20
epsilon: 1.0
lr: 1.0e-3
