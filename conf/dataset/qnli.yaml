# @package _global_
# QNLI: does a sentence answer a question? (extra: nlp)
dataset:
  name: qnli
default_model: distilbert
public: ag_news
