# @package _global_
# pairs of StackOverflow titles, duplicate or not (extra: nlp)
dataset:
  name: stackoverflow
default_model: bert
public: ag_news
