# @package _global_
# DPConvCNP: a curve with a band, from a small table with one or two inputs
model:
  name: convcnp
default_method: dp_sgd
lr: 1.0
clip: 1.0
batch_size: null
steps: 1
physical_batch_size: 8192
dataset:
  objective: regression
  discover: false
  test_share: 0.0
