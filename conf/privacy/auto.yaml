# @package _global_
# Poisson sampling and Gaussian noise, which is banded where a network gains from that
privacy:
  name: auto
  accountant: pld
  bands: auto
