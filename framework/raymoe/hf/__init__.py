"""`transformers`' models on our experts, and their weights in and out. The only user of `transformers`' model code.

The driver uses source, published, adoption, shards, settings, decoder_family and export_family, which load no torch.
"""
