# @package _global_
# your own NumPy arrays of features, signals, images or volumes
dataset:
  name: npz
default_model: mlp
