version: 1
model: mine.profile.yaml
kind: trace
source: {generator: chat, seed: 3, sessions: 2, turns: 2, prefix_tokens: 32, turn_tokens: 20}
engine: {block_size: 16, num_blocks: 200, max_model_len: 1024, assume_rules: 0.22.1}
dataset: vllm
concurrency: 2
latency: {speedup: 10, budgets: {ttft_ms: {p99: 500}}}
expect: {dropped: 0}
