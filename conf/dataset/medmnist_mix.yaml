# @package _global_
# MedMNIST: six sets in grey, 47 classes
dataset:
  name: medmnist_mix
public: mnist
delta: 1.0e-6
