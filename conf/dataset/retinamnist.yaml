# @package _global_
# MedMNIST: fundus photographs
dataset:
  name: retinamnist
public: mnist
