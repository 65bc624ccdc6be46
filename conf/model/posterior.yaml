# @package _global_
# the posterior of a linear, logistic or Poisson regression, by DPVIm
model:
  name: posterior
default_method: dp_sgd
default_optimizer: adam
lr: 0.03
lr_schedule: constant
steps: 4000
physical_batch_size: 8192
