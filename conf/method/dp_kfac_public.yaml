# @package _global_
# DP-KFC from the public data set
method:
  name: dp_kfac_public
  preconditioner: kfac
  probes: public
