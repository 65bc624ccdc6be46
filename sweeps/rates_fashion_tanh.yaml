# @package _global_
# a grid of rates: a third of Fashion-MNIST, on tanh_cnn
name: rates_fashion_tanh
hydra:
  sweeper:
    params:
      dataset: fashion_mnist
      model: tanh_cnn
      epochs: 2
      shots: 2000
      batch_size: 512
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 2,4,8,16,32
