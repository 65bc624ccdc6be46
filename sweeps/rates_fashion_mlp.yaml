# @package _global_
# a grid of rates: a third of Fashion-MNIST, on mlp with Adam
name: rates_fashion_mlp
hydra:
  sweeper:
    params:
      dataset: fashion_mnist
      model: mlp
      optimizer: adam
      shots: 2000
      epochs: 3
      batch_size: 512
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.005,0.01,0.02
