# @package _global_
# search for the best settings on validation data, with Optuna
task:
  name: tune
