# @package _global_
# a grid of rates: IMDB, as a bag of words
name: rates_imdb_words
hydra:
  sweeper:
    params:
      dataset: imdb
      dataset.test_split: 'null'
      epochs: 5
      clip: 0.1
      batch_size: 1024
      validation: 0.1
      eval_epochs: 100
      epsilon: 1,8
      lr: 8,16,32,64,128,256,512
