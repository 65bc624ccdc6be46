# @package _global_
# the paper's SST-2 results
name: paper_sst2
hydra:
  sweeper:
    params:
      experiment: paper_sst2
      method: dp_sgd,dp_kfac_pink,dp_kfac_public,nonprivate
      epsilon: 1,3,8
      seed: 42,7,91,23,58,134,76,3,219,65
