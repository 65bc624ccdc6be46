# @package _global_
# write synthetic copies of a table
task:
  name: synthesize
default_model: marginals
