# @package _global_
# MedMNIST: blood cells
dataset:
  name: bloodmnist
public: mnist
