# @package _global_
# DP-SGD: clip, sum and add noise
method:
  name: dp_sgd
