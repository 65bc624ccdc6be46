# @package _global_
# continual pre-training: a tenth of the rows are public, and train first
defaults:
  - override /dataset: cifar10
  - override /model: tanh_cnn
  - override /optimizer: adamw
  - override /privacy: gaussian

public_share: 0.1
public_phase:
  steps: 2000
  patience: 3
  lr: 1.0e-3
clipping: automatic
clip: 1.0  # so that the public phase's second moment is of a similar scale
batch_size: 512
lr: 3.0e-3
epochs: 10
kfac:
  trace_damping: 0
