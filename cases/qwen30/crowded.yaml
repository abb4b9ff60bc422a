# yaml-language-server: $schema=../../schemas/case.schema.json
version: 1
description: More agents than the cache can hold, so that it thrashes and requests are preempted.
model: qwen30
kind: trace
source: {generator: agent, seed: 1, sessions: 48, turns: 5, prefix_tokens: 512, turn_tokens: 600, reply_tokens: 300}
engine: {block_size: 16, num_blocks: 1200}
load: {users: 24, think_s: 0.2, replies: reused}
