# @package _global_
# MedMNIST: skin lesions
dataset:
  name: dermamnist
public: mnist
epochs: 10
lr: 3.0
