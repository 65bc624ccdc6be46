# @package _global_
# What the experiments behind the DP-KFC paper's tables share.
privacy:
  accountant: rdp
delta: 1.0e-5
batch_size: 256
clip: 1.0
lr_schedule: constant

# G comes from a mean loss and vanishes under the damping, so this is in effect the input side.
kfac:
  side: both
  probe_loss: mean
  damping: 1.0e-3
  damping_mode: absolute
  trace_damping: 0
  diagonal_damping: 1.0e-8
  rescale: false
  probes: 256
  rank: 256  # all that 256 probes can give
