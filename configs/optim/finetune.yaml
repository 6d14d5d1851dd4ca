# The default with `model.init_from`: a rate that pretrained weights survive, and no weight decay.
lr: 5e-5
weight_decay: 0.0
