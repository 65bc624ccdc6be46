# @package _global_
# batches in a fixed order, and banded correlated noise
privacy:
  name: bisr
  accountant: pld
