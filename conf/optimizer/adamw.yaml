# @package _global_
# Adam with decoupled weight decay
optimizer:
  name: adamw
nonprivate_lr: 0.003
fixed_lr: 0.01  # for the files that do not leave lr to auto
