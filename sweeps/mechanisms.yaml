# @package _global_
# the noise mechanisms at one epsilon, on MNIST
name: mechanisms
hydra:
  sweeper:
    params:
      experiment: mechanisms
      privacy: gaussian,plrv,tree,bisr,shuffle
      method: dp_sgd,dp_kfac_pink
      seed: 0,1,2
