# @package _global_
# a grid of rates: 1,000 images of Fashion-MNIST, on the paper's cnn
name: rates_fashion_few
hydra:
  sweeper:
    params:
      dataset: fashion_mnist
      model: cnn
      model.pool_first: true
      shots: 100
      epochs: 10
      batch_size: 200
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.25,0.5,1,2,4,8
