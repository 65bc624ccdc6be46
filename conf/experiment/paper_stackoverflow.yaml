# @package _global_
# the paper's linear head on frozen BERT
defaults:
  - /paper
  - override /dataset: stackoverflow
  - override /model: bert
  - override /optimizer: adam
  - override /privacy: gaussian

dataset:
  rows: 5000
model:
  pooling: pooled
batch_size: 64
epochs: 5
lr: 2.0e-4
