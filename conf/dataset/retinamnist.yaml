# @package _global_
# MedMNIST: fundus photographs
dataset:
  name: retinamnist
public: mnist
batch_size: 256
epochs: 10
lr: 1.0
