# @package _global_
# DP-KFC from uniform noise
plugins:
  mine: my_parts
method:
  name: uniform_kfac
  preconditioner: kfac
  probes: uniform
