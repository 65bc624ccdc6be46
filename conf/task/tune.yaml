# @package _global_
# search for the best settings on validation data, with Optuna (extra: tune)
task:
  name: tune
