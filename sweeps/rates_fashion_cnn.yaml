# @package _global_
# a grid of rates: a sixth of Fashion-MNIST, on the paper's cnn with Adam
name: rates_fashion_cnn
hydra:
  sweeper:
    params:
      dataset: fashion_mnist
      model: cnn
      model.pool_first: true
      optimizer: adam
      shots: 1000
      epochs: 4
      batch_size: 512
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.004,0.008,0.016,0.032
