# @package _global_
# MedMNIST: retinal OCT
dataset:
  name: octmnist
public: mnist
