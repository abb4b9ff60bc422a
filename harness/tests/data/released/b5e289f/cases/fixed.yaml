model: qwen30
kind: fixed
input_tokens: 20
output_tokens: 2
requests: 2
per_gpu_rate: 1.5
matrix: {tp: [1, 2]}
lmcache: {gib: 1}
snapshot: hashed
