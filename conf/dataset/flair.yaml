# @package _global_
# FLAIR: photos with several labels, by user (extra: vision)
dataset:
  name: flair
default_model: timm
epochs: 5
batch_size: 200
clip: 0.1
lr: ${oc.select:fixed_lr,1.0}  # auto has not been scored here
