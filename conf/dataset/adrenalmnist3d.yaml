# @package _global_
# MedMNIST, in 3-D: shapes of adrenal glands
dataset:
  name: adrenalmnist3d
default_model: cnn
