# @package _global_
# canaries in a language model, beside a twin without privacy
audit:
  name: secrets
