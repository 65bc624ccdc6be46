# @package _global_
# the paper's MNIST table: 5 methods x 7 epsilons x 10 seeds, and the non-private line
name: paper_mnist
hydra:
  sweeper:
    params:
      experiment: paper_mnist
      method: dp_sgd,dp_kfac_pink,dp_kfac_noise,dp_kfac_public,adadps,nonprivate
      epsilon: 0.5,1,2,3,5,7.5,10
      seed: 42,7,91,23,58,134,76,3,219,65
