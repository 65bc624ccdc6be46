# @package _global_
# your own images, by class or with masks; DICOM, NIfTI and WAV (extra: medical)
dataset:
  name: image_folder
default_model: cnn
