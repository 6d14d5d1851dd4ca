# For 512 H100s. docs/plan.md has the prediction, which no GPU has checked.
model: {init_from: deepseek-ai/DeepSeek-V3, seq_len: 4096, memory: recompute}
cluster: {workers: 512}
parallel: {pipeline: 32, expert: 16}
train: {global_batch: 15360, micro_batch: 2}
