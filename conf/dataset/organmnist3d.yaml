# @package _global_
# MedMNIST, in 3-D: abdominal organs in CT
dataset:
  name: organmnist3d
default_model: cnn
