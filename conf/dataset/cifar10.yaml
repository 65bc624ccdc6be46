# @package _global_
# CIFAR-10, 32 x 32 photographs
dataset:
  name: cifar10
public: cifar100
