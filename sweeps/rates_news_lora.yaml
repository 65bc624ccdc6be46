# @package _global_
# a grid of rates: AG News's test split, on a small BERT with LoRA
name: rates_news_lora
hydra:
  sweeper:
    params:
      dataset: ag_news
      dataset.train_split: test
      dataset.test_split: 'null'
      model: hf
      model.source: google/bert_uncased_L-2_H-128_A-2
      physical_batch_size: 320
      trainable: lora
      optimizer: adamw
      text.length: 32
      epochs: 1.5
      batch_size: 128
      kfac.probes: 256
      clip: 0.1
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 0.004,0.008,0.016,0.032
