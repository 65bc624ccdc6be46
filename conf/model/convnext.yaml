# @package _global_
# ConvNeXt-Tiny from timm, frozen (extra: vision)
model:
  name: convnext
  source: convnext_tiny.fb_in1k
trainable: head
physical_batch_size: 64
