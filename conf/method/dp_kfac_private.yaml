# @package _global_
# DP-KFC from pink noise, corrected by a factor that an eighth of the budget pays for
method:
  name: dp_kfac_private
  preconditioner: private_kfac
  probes: pink
