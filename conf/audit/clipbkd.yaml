# @package _global_
# a poisoned example, over many models
audit:
  name: clipbkd
