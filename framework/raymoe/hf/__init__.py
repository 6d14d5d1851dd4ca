"""`transformers`' models on our experts, and their weights in and out. The only user of `transformers`' model code.

The driver uses source, published, adoption, shards, settings and decoder_family, which load no torch.
"""
