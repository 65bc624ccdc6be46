# @package _global_
# Poisson sampling from parts that take turns, and banded correlated noise
privacy:
  name: banded
  accountant: pld
  bands: auto
