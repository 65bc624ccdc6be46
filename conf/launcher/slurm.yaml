# @package _global_
# submit a sweep as one SLURM job array
launcher:
  name: slurm
