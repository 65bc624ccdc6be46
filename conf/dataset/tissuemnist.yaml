# @package _global_
# MedMNIST: kidney cortex cells
dataset:
  name: tissuemnist
public: mnist
delta: 1.0e-6
