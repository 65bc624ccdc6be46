# @package _global_
# no clipping, no noise and no guarantee
method:
  name: nonprivate
  private: false
