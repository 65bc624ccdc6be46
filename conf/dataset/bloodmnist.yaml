# @package _global_
# MedMNIST: blood cells
dataset:
  name: bloodmnist
public: mnist
epochs: 10
lr: 3.0
