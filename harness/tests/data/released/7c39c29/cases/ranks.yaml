version: 1
model: qwen30
kind: trace
source: {generator: chat, sessions: 2, turns: 2}
dp: 2
