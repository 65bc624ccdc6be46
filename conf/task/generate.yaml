# @package _global_
# answer a file of prompts with a language model
task:
  name: generate
