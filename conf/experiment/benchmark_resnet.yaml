# @package _global_
# the benchmark on a ResNet with GroupNorm, 32 x 32 pixels, batch 64
defaults:
  - override /model: small_resnet
  - override /task: benchmark
  - override /privacy: gaussian

dataset:
  channels: 3
  side: 32
  size: 50000
task:
  steps: 6
batch_size: 64
