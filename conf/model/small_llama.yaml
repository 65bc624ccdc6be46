# @package _global_
# an untrained Llama, 4 layers of width 512 (extra: nlp)
model:
  name: small_llama
