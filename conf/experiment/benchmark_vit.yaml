# @package _global_
# the benchmark on a ViT, 3 layers of width 192, 145 tokens, batch 24
defaults:
  - override /model: tiny_vit
  - override /task: benchmark
  - override /privacy: gaussian

dataset:
  channels: 3
  side: 48
  size: 50000
model:
  patch: 4
  width: 192
  layers: 3
task:
  steps: 6
batch_size: 24
