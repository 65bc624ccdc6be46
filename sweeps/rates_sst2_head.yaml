# @package _global_
# a grid of rates: SST-2, on a head over MiniLM
name: rates_sst2_head
hydra:
  sweeper:
    params:
      dataset: sst2
      model: hf
      model.source: sentence-transformers/all-MiniLM-L6-v2
      text.length: 64
      shots: 4000
      epochs: 10
      clip: 0.1
      batch_size: 1024
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 2,4,8,16,32
