# @package _global_
# CrossViT-Tiny from timm, frozen (extra: vision)
model:
  name: crossvit
  source: crossvit_tiny_240.in1k
  sets_size: true
trainable: head
physical_batch_size: 64
