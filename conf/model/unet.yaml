# @package _global_
# a small U-Net with GroupNorm, for masks of images and volumes
model:
  name: unet
physical_batch_size: 32
kfac:
  probes: 64  # each of a probe's positions is a sample
