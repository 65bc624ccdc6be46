# @package _global_
# shots x epsilon
name: few_shot
hydra:
  sweeper:
    params:
      experiment: few_shot
      method: dp_sgd,dp_kfac_pink
      shots: 5,25,100
      epsilon: 1,8
      seed: 0,1,2
