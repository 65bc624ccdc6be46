# @package _global_
# MNIST by writer, with each of its 539 writers as one user
dataset:
  name: qmnist
default_model: logreg
public: fashion_mnist
eval_epochs: 4
