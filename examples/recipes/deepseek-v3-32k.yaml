# For 512 H100s. docs/plan.md has the prediction, which no GPU has checked.
model: {init_from: deepseek-ai/DeepSeek-V3, seq_len: 32768, memory: recompute}
cluster: {workers: 512}
parallel: {pipeline: 32, context: 4, expert: 16}
train: {global_batch: 2048, micro_batch: 1}
