# @package _global_
# a mixture that generates a table's rows, fitted by DPVIm
model:
  name: mixture
default_method: dp_sgd
default_optimizer: adam
lr: 0.05
lr_schedule: constant
steps: 2000
physical_batch_size: 8192
dataset:
  objective: density
  test_share: 0.0
