# @package _global_
# a grid of rates: digits, on the paper's cnn
name: rates_digits_cnn
hydra:
  sweeper:
    params:
      dataset: digits
      clip: 0.1
      batch_size: 256
      epochs: 20
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.5,1,2,4,8
