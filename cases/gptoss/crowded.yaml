# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: Many users of a sliding-window model ask about parts of the same long documents.
model: gptoss
kind: trace
source: {generator: churn, seed: 1, requests: 400, documents: 32, blocks: 80, block_size: 64}
engine: {block_size: 64, num_blocks: 3000, max_model_len: 8192}
load: {users: 16, think_s: 0.2}
