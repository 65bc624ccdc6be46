# @package _global_
# a grid of rates: a sixth of MNIST, on tanh_cnn with Adam
name: rates_mnist_tanh
hydra:
  sweeper:
    params:
      dataset: mnist
      model: tanh_cnn
      optimizer: adam
      shots: 1000
      epochs: 4
      batch_size: 512
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.008,0.016,0.032,0.064
