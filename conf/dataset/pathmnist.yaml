# @package _global_
# MedMNIST: colon pathology
dataset:
  name: pathmnist
public: mnist
