"""Helpers that put numbers into the sentences of messages."""

from collections.abc import Sequence

_SINGULAR_VERBS = {"are": "is", "were": "was", "have": "has"}


def count_text(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 case" or "2,000 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def agreeing(count: int, predicate: str) -> str:
    """Return a predicate that starts with a plural verb, with that verb in the singular if `count` is 1."""
    if count != 1:
        return predicate
    verb, _, rest = predicate.partition(" ")
    return f"{_SINGULAR_VERBS.get(verb, verb + 's')} {rest}"


def join_first(items: Sequence[object], limit: int) -> str:
    """Join the first `limit` items, and give the number of the rest, as in "a, b and 3 more"."""
    shown = ", ".join(map(str, items[:limit]))
    return f"{shown} and {len(items) - limit} more" if len(items) > limit else shown
