# For 8 H100s. docs/plan.md has the prediction, which no GPU has checked.
model: {init_from: openai/gpt-oss-20b, seq_len: 32768}
cluster: {workers: 8}
parallel: {context: 8, expert: 4, shard: true}
train: {global_batch: 64, micro_batch: 1}
