# @package _global_
# SST-2 phrases, by sentiment (extra: nlp)
dataset:
  name: sst2
default_model: distilbert
public: imdb
