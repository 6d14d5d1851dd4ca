# raymoe.config.Config holds every key's default. A preset changes a few of them.
defaults:
  - _self_
  - model: tiny
  - router: softmax
  - optim: null
  - sweep: null
