# @package _global_
# a grid of rates: SST-2, on all of a small BERT
name: rates_sst2_bert
hydra:
  sweeper:
    params:
      dataset: sst2
      model: hf
      model.source: google/bert_uncased_L-2_H-128_A-2
      physical_batch_size: 320
      trainable: all
      optimizer: adam
      text.length: 24
      shots: 8000
      epochs: 1
      batch_size: 256
      kfac.probes: 256
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.001,0.002,0.004,0.008
