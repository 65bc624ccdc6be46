# @package _global_
# four of the paper's transfer pairs; add dataset=cifar100 public=mnist for the fifth
name: paper_transfer
hydra:
  sweeper:
    params:
      experiment: paper_transfer
      dataset: fashion_mnist,pathmnist,cifar100,medmnist_mix
      method: dp_sgd,dp_kfac_public,dp_kfac_pink,dp_kfac_oracle
      seed: 42,7,91,23,58,134,76,3,219,65
