# @package _global_
# a generator of a table's rows, fitted to noisy counts of its columns and their pairs
model:
  name: marginals
default_method: dp_sgd
lr: 1.0
clip: 1.0
batch_size: null
steps: 1
physical_batch_size: 8192
dataset:
  objective: density
  test_share: 0.04
