# @package _global_
# the paper's logistic regression, on hashed words weighted by the public set
defaults:
  - /paper
  - override /dataset: imdb
  - override /model: logreg
  - override /optimizer: sgd
  - override /privacy: gaussian

text:
  words: hashed_idf
delta: 4.0e-5  # 1/N
epochs: 32
lr: 0.1
loss: plain
