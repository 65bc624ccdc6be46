# @package _global_
# two small convolutions on cached 2-D scattering features (extra: scattering)
model:
  name: scatter_cnn
kfac:
  alpha: 1.5
  brightness: 0.3
  probes: 2048
