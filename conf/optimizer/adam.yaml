# @package _global_
# Adam
optimizer:
  name: adam
nonprivate_lr: 0.003
server_lr: 0.01
