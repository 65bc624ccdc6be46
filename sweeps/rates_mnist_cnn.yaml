# @package _global_
# a grid of rates: a sixth of MNIST, on the paper's cnn
name: rates_mnist_cnn
hydra:
  sweeper:
    params:
      dataset: mnist
      model: cnn
      model.pool_first: true
      shots: 1000
      epochs: 4
      batch_size: 512
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 1,2,4,8,16
