# @package _global_
# canaries through the real step: sensitivity, noise, sampling and the preconditioner
audit:
  name: mechanism
