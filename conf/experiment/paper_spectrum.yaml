# @package _global_
# the paper's Figure 2: eigenvalues of the factors and the Hessian
defaults:
  - /paper
  - override /dataset: mnist
  - override /model: cnn
  - override /optimizer: adam
  - override /task: analyze
  - override /privacy: gaussian

task:
  kind: spectrum
  mismatched: photo_patches
epochs: 5
epsilon: 1.0
lr: 1.0e-3
