# @package _global_
# the state of every run under a name
task:
  name: status
