# @package _global_
# DP-KFC from noise with the inputs' mean, spread and spectrum, for up to 5% of the budget
method:
  name: dp_kfac_fitted
  preconditioner: fitted_kfac
  probes: pink
kfac:
  probes: 256
  refresh_epochs: 0.25
  brake: 0.5
