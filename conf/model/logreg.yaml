# @package _global_
# logistic regression
model:
  name: logreg
trainable: head
