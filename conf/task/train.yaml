# @package _global_
# train a model, or resume its run
task:
  name: train
