# @package _global_
# no clipping, no noise and no guarantee
method:
  name: nonprivate
  private: false
fixed_lr: ${oc.select:nonprivate_lr,0.1}
