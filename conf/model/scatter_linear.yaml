# @package _global_
# a linear head on cached 2-D scattering features (extra: scattering)
model:
  name: scatter_linear
trainable: head
kfac:
  alpha: 1.5
  brightness: 0.3
  probes: 2048
  damping: 30.0
  private_damping: 10.0
  repeat: true
  refresh_epochs: null
