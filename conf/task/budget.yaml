# @package _global_
# the noise for an epsilon, or the epsilon for a noise_multiplier
task:
  name: budget
