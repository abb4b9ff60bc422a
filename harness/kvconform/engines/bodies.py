"""Requests that belong to no case."""

import uuid

from kvconform.cases.rows import exact_output
from kvconform.support.documents import Document


def new_salt() -> str:
    return f"kvconform{uuid.uuid4().hex[:16]}"


def probe_body(tokens: int, variant: int = 0, output: int = 1) -> Document:
    """Token ids that any vocabulary has."""
    return {"prompt": [200 + variant] * tokens} | exact_output(output)
