# @package _global_
# a small vision transformer
model:
  name: tiny_vit
