# @package _global_
# membership inference by loss and by LiRA, over many models
audit:
  name: membership
