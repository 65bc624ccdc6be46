# @package _global_
# the paper's StackOverflow results
name: paper_stackoverflow
hydra:
  sweeper:
    params:
      experiment: paper_stackoverflow
      method: dp_sgd,dp_kfac_pink,dp_kfac_public,nonprivate
      epsilon: 0.5,1,2,3,5,7.5,10
      seed: 42,7,91,23,58,134,76,3,219,65
