# @package _global_
# MedMNIST, in 3-D: lung nodules in CT
dataset:
  name: nodulemnist3d
default_model: cnn
