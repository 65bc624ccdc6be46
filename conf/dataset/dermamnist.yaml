# @package _global_
# MedMNIST: skin lesions
dataset:
  name: dermamnist
public: mnist
