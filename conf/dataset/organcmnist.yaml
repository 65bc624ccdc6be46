# @package _global_
# MedMNIST: abdominal CT, coronal
dataset:
  name: organcmnist
public: mnist
epochs: 10
lr: 3.0
