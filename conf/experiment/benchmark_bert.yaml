# @package _global_
# the benchmark on a small BERT, 64 tokens, batch 32
defaults:
  - override /dataset: random_tokens
  - override /model: small_bert
  - override /task: benchmark
  - override /privacy: gaussian

task:
  steps: 6
batch_size: 32
