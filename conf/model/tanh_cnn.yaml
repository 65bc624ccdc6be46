# @package _global_
# Tramer and Boneh's network, for images of 16 x 16 or more
model:
  name: tanh_cnn
