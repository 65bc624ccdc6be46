"""Step time and peak memory of our methods, plain training and Opacus, in one run."""
