# @package _global_
# spectra, signal to noise, curvature and more; most read private data without noise
task:
  name: analyze
