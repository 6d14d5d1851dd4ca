model: {init_from: Qwen/Qwen3-30B-A3B, seq_len: 32768}
cluster: {workers: 8}
train: {global_batch: 64}
