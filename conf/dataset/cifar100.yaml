# @package _global_
# CIFAR-100, 32 x 32 photographs
dataset:
  name: cifar100
public: cifar10
