# @package _global_
# DP-KFC from the private data: an upper bound, with no guarantee
method:
  name: dp_kfac_oracle
  preconditioner: kfac
  probes: private
