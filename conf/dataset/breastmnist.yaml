# @package _global_
# MedMNIST: breast ultrasound
dataset:
  name: breastmnist
public: mnist
