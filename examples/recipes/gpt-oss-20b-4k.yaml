# For 8 H100s. docs/plan.md has the prediction, which no GPU has checked.
model: {init_from: openai/gpt-oss-20b, seq_len: 4096}
cluster: {workers: 8}
parallel: {expert: 4, shard: true}
train: {global_batch: 512, micro_batch: 1}
