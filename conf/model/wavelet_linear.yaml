# @package _global_
# a linear head on cached wavelet features: the best model for small images
model:
  name: wavelet_linear
trainable: head
kfac:
  alpha: 1.5
  brightness: 0.3
  probes: 2048
  damping: 10.0
  private_damping: 2.0
  repeat: true
  refresh_epochs: null
