# @package _global_
# MedMNIST: abdominal CT, sagittal
dataset:
  name: organsmnist
public: mnist
epochs: 10
lr: 3.0
