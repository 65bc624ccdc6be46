# @package _global_
# a small ResNet with GroupNorm
model:
  name: small_resnet
