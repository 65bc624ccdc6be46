# @package _global_
# MedMNIST: chest X-rays
dataset:
  name: pneumoniamnist
public: mnist
epochs: 10
lr: 3.0
