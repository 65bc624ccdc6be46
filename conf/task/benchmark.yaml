# @package _global_
# step time and peak memory, against non-private training and Opacus
defaults:
  - override /dataset: random_images
task:
  name: benchmark
batch_size: 256
