# @package _global_
# AG News, by topic (extra: nlp)
dataset:
  name: ag_news
default_model: logreg
public: imdb
