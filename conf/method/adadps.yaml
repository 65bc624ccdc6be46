# @package _global_
# AdaDPS: a diagonal preconditioner from the public data set
method:
  name: adadps
  preconditioner: diagonal
  probes: public
