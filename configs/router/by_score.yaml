# @package _global_
# In training, a full expert keeps a sequence's best requests.
model:
  moe: {capacity_factor: 1.25, truncate: score}
