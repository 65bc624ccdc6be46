# @package _global_
# MedMNIST: abdominal CT, axial
dataset:
  name: organamnist
public: mnist
