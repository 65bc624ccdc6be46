# @package _global_
# the paper's linear head on frozen CrossViT
defaults:
  - /paper
  - override /dataset: cifar100
  - override /model: crossvit
  - override /optimizer: adam
  - override /privacy: gaussian

epochs: 5
lr: 1.0e-3
