# @package _global_
# the best recipe for the paper's cnn on MNIST without public data, at epsilon 2
defaults:
  - override /dataset: mnist
  - override /model: cnn
  - override /privacy: gaussian

model:
  pool_first: true
epsilon: 2.0
batch_size: 2048
epochs: 15
lr: 9.0
pretrain_steps: 1000
clip: 0.1
kfac:
  trace_damping: 0
