# @package _global_
# Poisson sampling and PLRV-O noise
privacy:
  name: plrv
  accountant: rdp
  k: 1000.0
