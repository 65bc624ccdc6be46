# @package _global_
# a linear, logistic or Poisson regression with intervals, by noisy Newton steps
model:
  name: glm
default_method: dp_sgd
lr: 1.0
clip: 1.0
batch_size: null
steps: 1
physical_batch_size: 8192
dataset:
  test_share: 0.0
