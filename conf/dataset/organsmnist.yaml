# @package _global_
# MedMNIST: abdominal CT, sagittal
dataset:
  name: organsmnist
public: mnist
