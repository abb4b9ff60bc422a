"""Builds the salts and the probe requests that belong to no case."""

import uuid

from kvconform.cases.rows import exact_output
from kvconform.support.documents import Document


def new_salt() -> str:
    """Return a random `cache_salt`, under which no cache holds anything yet."""
    return f"kvconform{uuid.uuid4().hex[:16]}"


def probe_body(tokens: int, variant: int = 0, output: int = 1) -> Document:
    """Return a request of `tokens` token ids that any vocabulary has. Different variants share no prefix."""
    return {"prompt": [200 + variant] * tokens} | exact_output(output)
