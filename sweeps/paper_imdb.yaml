# @package _global_
# the paper's IMDB results
name: paper_imdb
hydra:
  sweeper:
    params:
      experiment: paper_imdb
      method: dp_sgd,dp_kfac_pink,dp_kfac_public,nonprivate
      epsilon: 0.5,1,1.5,2.8,8
      seed: 42,7,91,23,58,134,76,3,219,65
