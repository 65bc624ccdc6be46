# @package _global_
# DP-AdamBC: Adam, less the noise in its second moment
optimizer:
  name: adambc
nonprivate_lr: 0.003
fixed_lr: 0.005  # for the files that do not leave lr to auto
