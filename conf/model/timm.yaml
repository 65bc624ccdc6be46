# @package _global_
# any timm model, frozen (extra: vision)
model:
  name: timm
  source: resnet18.a1_in1k
  sets_size: true
trainable: head
physical_batch_size: 64
