model: {init_from: deepseek-ai/DeepSeek-V3, seq_len: 4096}
cluster: {workers: 512}
train: {global_batch: 15360}
