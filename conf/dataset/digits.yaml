# @package _global_
# scikit-learn's 8 x 8 digits; needs no download
dataset:
  name: digits
public: photo_patches
defaults_for_models:
  wavelet_linear:
    lr: ${oc.select:fixed_lr,1.0}  # on so few and small images, auto loses 4 points
    kfac: {trace_damping: 0}
