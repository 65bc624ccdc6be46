# @package _global_
# MedMNIST, in 3-D: shapes of brain vessels
dataset:
  name: vesselmnist3d
default_model: cnn
