# @package _global_
# Poisson sampling and Gaussian noise
privacy:
  name: gaussian
  accountant: pld
