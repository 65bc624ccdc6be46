# @package _global_
# your own NumPy arrays of features or images
dataset:
  name: npz
default_model: mlp
