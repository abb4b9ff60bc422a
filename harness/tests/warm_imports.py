"""The start-up work that warm.py's fork server does once, for all of its forks."""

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
gc.freeze()  # Otherwise each fork's garbage collector walks this heap, and so copies it.
