# @package _global_
# search within one epsilon, and keep only the best run (extra: tune)
task:
  name: select
