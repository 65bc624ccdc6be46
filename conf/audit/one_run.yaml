# @package _global_
# many canaries in one run, white-box and black-box
audit:
  name: one_run
