# @package _global_
# DP-FTRL: shuffled batches, and noise from a tree for each epoch
privacy:
  name: tree
  accountant: pld
