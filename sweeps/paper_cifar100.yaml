# @package _global_
# the paper's CIFAR-100 results
name: paper_cifar100
hydra:
  sweeper:
    params:
      experiment: paper_cifar100
      method: dp_sgd,dp_kfac_pink,dp_kfac_public,nonprivate
      epsilon: 0.5,1,2,3,5,7.5,10
      seed: 42,7,91,23,58,134,76,3,219,65
