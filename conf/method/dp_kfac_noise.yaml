# @package _global_
# DP-KFC from white noise
method:
  name: dp_kfac_noise
  preconditioner: kfac
  probes: white
