# @package _global_
# shuffled batches, with the epsilon that they really have
privacy:
  name: shuffle
  accountant: pld
