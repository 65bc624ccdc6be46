# @package _global_
# a hybrid: the input factor from public data, the output factor from pink noise
method:
  name: dp_kfac_public_pink
  preconditioner: kfac
  probes: public
  output_probes: pink
kfac:
  side: both
