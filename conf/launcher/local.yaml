# @package _global_
# run a sweep on this machine
launcher:
  name: local
