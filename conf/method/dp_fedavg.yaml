# @package _global_
# DP-FedAvg: each user takes local steps, and their update is clipped
method:
  name: dp_fedavg
  fedavg: true
# The automatic settings are not made for local steps.
batch_size: 128
epochs: 20
clip: 0.2
lr: ${oc.select:fixed_lr,0.3}
