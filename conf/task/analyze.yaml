# @package _global_
# spectra, covariance tracking or signal to noise; reads private data without noise
task:
  name: analyze
