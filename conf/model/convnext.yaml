# @package _global_
# ConvNeXt-Tiny from timm, frozen (extra: vision)
model:
  name: convnext
  source: convnext_tiny.fb_in1k
  sets_size: true
trainable: head
physical_batch_size: 64
