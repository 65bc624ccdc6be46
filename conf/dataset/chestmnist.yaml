# @package _global_
# MedMNIST: chest X-rays, each with 14 labels
dataset:
  name: chestmnist
public: mnist
