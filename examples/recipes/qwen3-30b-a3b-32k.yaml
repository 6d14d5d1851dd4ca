# For 8 H100s. docs/plan.md has the prediction, which no GPU has checked.
model: {init_from: Qwen/Qwen3-30B-A3B, seq_len: 32768, memory: recompute}
cluster: {workers: 8}
parallel: {pipeline: 2, context: 4, expert: 2, shard: true}
train: {global_batch: 64, micro_batch: 1}
