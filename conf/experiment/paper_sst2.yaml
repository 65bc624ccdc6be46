# @package _global_
# the paper's linear head on frozen DistilBERT
defaults:
  - /paper
  - override /dataset: sst2
  - override /model: distilbert
  - override /optimizer: adam
  - override /privacy: gaussian

model:
  pooling: first
batch_size: 64
physical_batch_size: 128
epochs: 3
lr: 2.0e-4
