# @package _global_
# MedMNIST, in 3-D: synapses under the electron microscope
dataset:
  name: synapsemnist3d
default_model: cnn
