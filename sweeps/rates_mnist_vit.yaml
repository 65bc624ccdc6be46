# @package _global_
# a grid of rates: a sixth of MNIST, on tiny_vit with Adam
name: rates_mnist_vit
hydra:
  sweeper:
    params:
      dataset: mnist
      model: tiny_vit
      optimizer: adam
      shots: 1000
      epochs: 2
      batch_size: 256
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.002,0.004,0.008,0.016,0.032
