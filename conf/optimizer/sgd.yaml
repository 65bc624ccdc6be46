# @package _global_
# SGD with momentum
optimizer:
  name: sgd
nonprivate_lr: 0.1
