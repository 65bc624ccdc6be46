# @package _global_
# MedMNIST: abdominal CT, coronal
dataset:
  name: organcmnist
public: mnist
