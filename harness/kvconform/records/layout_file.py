"""The file format for a KV cache layout, which `kvconform layout --json` prints."""

from pathlib import Path
from typing import Literal

from kvconform.errors import InputError
from kvconform.layout import Layout
from kvconform.support.documents import StoredStruct, convert_document, read_json

SCHEMA: Literal["kvconform-layout-v1"] = "kvconform-layout-v1"


class LayoutFile(StoredStruct, frozen=True):
    """A KV cache layout, with the vLLM release, the model and the flags that led to it."""

    schema: Literal["kvconform-layout-v1"]
    vllm: str
    model: str
    flags: list[str]
    notes: list[str]
    layout: Layout


def read_layout(path: Path) -> LayoutFile:
    document = read_json(path)
    if not (isinstance(document, dict) and document.get("schema") == SCHEMA):
        raise InputError(f"{path}: not a {SCHEMA} file. `kvconform layout --json` prints one.")
    return convert_document(document, LayoutFile, path)
