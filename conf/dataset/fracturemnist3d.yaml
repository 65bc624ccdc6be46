# @package _global_
# MedMNIST, in 3-D: rib fractures in CT
dataset:
  name: fracturemnist3d
default_model: cnn
