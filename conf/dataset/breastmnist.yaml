# @package _global_
# MedMNIST: breast ultrasound
dataset:
  name: breastmnist
public: mnist
batch_size: 256
epochs: 10
lr: 1.0
