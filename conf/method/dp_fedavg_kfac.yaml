# @package _global_
# DP-FedAvg with DP-KFC in the local steps
method:
  name: dp_fedavg_kfac
  fedavg: true
  preconditioner: kfac
  probes: pink
# The automatic settings are not made for local steps.
batch_size: 128
epochs: 20
clip: 0.2
lr: ${oc.select:fixed_lr,0.3}
kfac: {repeat: false, refresh_epochs: 1.0}
