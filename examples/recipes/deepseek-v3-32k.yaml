model: {init_from: deepseek-ai/DeepSeek-V3, seq_len: 32768}
cluster: {workers: 512}
train: {global_batch: 2048}
