"""Helpers that put numbers into the sentences of messages."""


def count_text(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 case" or "2,000 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
