# @package _global_
# fit a regression, and give its coefficients with intervals
task:
  name: posterior
default_model: glm
