# @package _global_
# the benchmark on DistilGPT-2, 64 tokens, batch 8
defaults:
  - override /dataset: random_tokens
  - override /model: distilgpt2
  - override /task: benchmark
  - override /privacy: gaussian

dataset:
  vocabulary: 50257
  next_token: true
model:
  pretrained: false
task:
  steps: 3
  runs: 3
batch_size: 8
kfac:
  probes: 256
