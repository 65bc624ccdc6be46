# @package _global_
# a perceptron with 512 and 256 hidden units
model:
  name: mlp
