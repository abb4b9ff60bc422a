"""Edits vLLM's source as it is imported. NEXT_RELEASE is a JSON object that maps old text to new text."""

import json
import os
from importlib.machinery import SourceFileLoader

EDITS = json.loads(os.environ.get("NEXT_RELEASE", "{}"))
get_code = SourceFileLoader.get_code


def get_edited_code(loader, name):
    source = loader.get_source(name) if name.partition(".")[0] == "vllm" else ""
    if not any(old in source for old in EDITS):
        return get_code(loader, name)
    for old, new in EDITS.items():
        source = source.replace(old, new)
    return loader.source_to_code(source, loader.path)


if EDITS:
    SourceFileLoader.get_code = get_edited_code
