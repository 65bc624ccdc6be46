# @package _global_
# DP-KFC from pink noise, or from random tokens for text
method:
  name: dp_kfac_pink
  preconditioner: kfac
  probes: pink
