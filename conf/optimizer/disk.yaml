# @package _global_
# DiSK: a Kalman filter on the gradient, in front of SGD; two passes a step
optimizer:
  name: disk
nonprivate_lr: 0.1
