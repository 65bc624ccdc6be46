# @package _global_
# a grid of rates: QMNIST by writer, on a linear model
name: rates_writers
hydra:
  sweeper:
    params:
      dataset: qmnist
      epochs: 10
      clip: 1.0
      batch_size: 135
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.0125,0.025,0.05,0.1,0.2,0.4,0.8
