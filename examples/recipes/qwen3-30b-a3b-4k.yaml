model: {init_from: Qwen/Qwen3-30B-A3B, seq_len: 4096}
cluster: {workers: 8}
train: {global_batch: 512}
