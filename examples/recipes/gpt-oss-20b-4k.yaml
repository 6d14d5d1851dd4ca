model: {init_from: openai/gpt-oss-20b, seq_len: 4096}
cluster: {workers: 8}
train: {global_batch: 512}
