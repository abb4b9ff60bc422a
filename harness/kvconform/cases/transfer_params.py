"""Decides which of the requests' `kv_transfer_params` are safe to pass on to an engine."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from kvconform.flags.vetting import vet_document
from kvconform.support.documents import Document, compact_json
from kvconform.support.wording import join_first
from kvconform.traces.trace import Trace

FIELD = "kv_transfer_params"
_TAG_PREFIX = "lmcache.tag."
_NAMES_SHOWN = 5


def with_safe_params(trace: Trace) -> tuple[Trace, tuple[str, ...]]:
    """Return the trace without the values that could name code or a file, and a note if there were any."""
    if trace.transfer_params is None:
        return trace, ()
    safe: dict[str, str] = {"": ""}
    left_out: dict[str, None] = {}
    for text in dict.fromkeys(filter(None, trace.transfer_params)):
        params = {key: _hashed_if_a_tag(key, value) for key, value in json.loads(text).items()}
        kept, names = vet_document((FIELD,), params)
        safe[text] = compact_json(kept) if kept else ""
        left_out |= dict.fromkeys(names)
    texts = np.array([safe[text] for text in trace.transfer_params], dtype=object)
    note = (
        f"Free text in {join_first(list(left_out), _NAMES_SHOWN)} is not sent, because it could name code or "
        "a file. The KV connector may treat those requests differently in production."
    )
    return replace(trace, transfer_params=texts if any(texts) else None), (note,) if left_out else ()


def _hashed_if_a_tag(key: str, value: object) -> object:
    """Replace the value of an LMCache tag with a number. LMCache only compares tags, to separate tenants."""
    if not key.startswith(_TAG_PREFIX):
        return value
    return str(int(hashlib.sha256(str(value).encode(errors="replace")).hexdigest()[:14], 16))


def params_of(trace: Trace, index: int) -> Document:
    """Return the field to add to a request's body, which is empty if the request has no parameters."""
    text = "" if trace.transfer_params is None else trace.transfer_params[index]
    return {FIELD: json.loads(text)} if text else {}
