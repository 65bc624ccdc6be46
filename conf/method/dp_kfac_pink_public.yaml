# @package _global_
# a hybrid: the input factor from pink noise, the output factor from public data
method:
  name: dp_kfac_pink_public
  preconditioner: kfac
  probes: pink
  output_probes: public
kfac:
  side: both
