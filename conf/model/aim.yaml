# @package _global_
# AIM, which generates a table's rows from noisy marginals (extra: synthesis)
model:
  name: aim
default_method: dp_sgd
lr: 1.0
clip: 1.0
batch_size: null
steps: 1
physical_batch_size: 8192
dataset:
  objective: density
  test_share: 0.0
