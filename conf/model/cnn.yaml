# @package _global_
# the DP-KFC paper's two convolutions and 128 hidden units
model:
  name: cnn
