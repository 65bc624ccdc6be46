# @package _global_
# a grid of rates: a folder of images, on tanh_cnn; add dataset.path and release=false
name: rates_photos_tanh
hydra:
  sweeper:
    params:
      dataset: image_folder
      model: tanh_cnn
      epochs: 2
      batch_size: 512
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 2,4,8,16
