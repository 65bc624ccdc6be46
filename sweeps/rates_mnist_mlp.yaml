# @package _global_
# a grid of rates: a third of MNIST, on mlp
name: rates_mnist_mlp
hydra:
  sweeper:
    params:
      dataset: mnist
      model: mlp
      epochs: 3
      shots: 2000
      clip: 0.1
      batch_size: 1024
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 2,4,8,16,32
