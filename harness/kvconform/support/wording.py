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


def duration_text(seconds: float) -> str:
    """Return a rough duration, such as "40 s" or "3 min"."""
    if seconds < 90:
        return f"{max(5 * round(seconds / 5), 5)} s"
    return f"{round(seconds / 60):,} min"
