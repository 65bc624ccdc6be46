# @package _global_
# the benchmark on a small Llama with LoRA, 128 tokens, batch 8
defaults:
  - override /dataset: random_tokens
  - override /model: small_llama
  - override /task: benchmark
  - override /privacy: gaussian

dataset:
  length: 128
  vocabulary: 8192
  next_token: true
trainable: lora
task:
  steps: 6
batch_size: 8
kfac:
  probes: 256
