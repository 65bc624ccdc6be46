# @package _global_
# your own images, a folder for each class
dataset:
  name: image_folder
default_model: cnn
