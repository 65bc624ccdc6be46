# @package _global_
# full batches, and a budget for each example
privacy:
  name: individual
  accountant: pld
batch_size: null
