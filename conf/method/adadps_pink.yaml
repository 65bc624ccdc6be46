# @package _global_
# AdaDPS from pink noise
method:
  name: adadps_pink
  preconditioner: diagonal
  probes: pink
