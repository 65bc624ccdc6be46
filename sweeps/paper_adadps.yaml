# @package _global_
# the paper's comparison with AdaDPS
name: paper_adadps
hydra:
  sweeper:
    params:
      experiment: paper_adadps
      method: dp_sgd,adadps,adadps_pink,dp_kfac_pink,dp_kfac_public
      seed: 42,7,91,23,58,134,76,3,219,65
