# @package _global_
# Adam with decoupled weight decay
optimizer:
  name: adamw
nonprivate_lr: 0.003
server_lr: 0.01
