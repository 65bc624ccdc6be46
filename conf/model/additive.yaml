# @package _global_
# a curve for each number of a table, and a surface for each pair
model:
  name: additive
trainable: head
