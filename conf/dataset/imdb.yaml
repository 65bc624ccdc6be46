# @package _global_
# IMDB film reviews, by sentiment (extra: nlp)
dataset:
  name: imdb
default_model: logreg
public: ag_news
