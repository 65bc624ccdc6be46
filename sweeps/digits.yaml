# @package _global_
# a small grid that needs no download
name: digits
hydra:
  sweeper:
    params:
      method: dp_sgd,dp_kfac_pink,nonprivate
      epsilon: 1,3
      seed: range(3)
