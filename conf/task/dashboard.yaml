# @package _global_
# publish the W&B dashboard that compares runs (extra: dashboard)
task:
  name: dashboard
