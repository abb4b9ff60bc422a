version: 1
model: qwen30
kind: trace
source: {generator: chat, sessions: 2, turns: 2}
engine: {block_size: 16, num_blocks: 200, max_model_len: 2048}
offload: {num_tokens: 8000}
