"""What warm.py's process does once, for all of its forks."""

import gc
import importlib

from kvconform.models.tokenizer import load_tokenizer

for name in (
    "measuring.servers",
    "measuring.shrinking",
    "measuring.recording",
    "reports.page",
    "reports.run",
):
    importlib.import_module(f"kvconform.{name}")
for name in ("pytest", "jsonschema"):
    importlib.import_module(name)
load_tokenizer("qwen30").decode([])
gc.freeze()  # else each fork's collections walk this heap, and so copy it
