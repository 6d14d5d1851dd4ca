model: {init_from: openai/gpt-oss-20b, seq_len: 32768}
cluster: {workers: 8}
train: {global_batch: 64}
