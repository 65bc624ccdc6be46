# @package _global_
# MedMNIST: chest X-rays
dataset:
  name: pneumoniamnist
public: mnist
