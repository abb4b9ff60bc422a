"""Helpers that put several names into one table cell or sentence."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from string import digits

from kvconform.records.changes import Change


def _are_equal(letters: tuple[str, ...]) -> bool:
    return len(set(letters)) == 1


def join_with_braces(names: Sequence[str]) -> str:
    """Join names in the form of a shell's brace expansion, as in chat-tp{1,2,4}."""
    names = list(dict.fromkeys(names))
    if len(names) == 1:
        return names[0]
    start = "".join(letters[0] for letters in takewhile(_are_equal, zip(*names, strict=False))).rstrip(digits)
    if not all(name[len(start) :][:1].isdigit() for name in names):
        start = start[: max(map(start.rfind, "-:[")) + 1]
    end = "]" if all(name.endswith("]") for name in names) and "[" in start else ""
    middles = [name.removeprefix(start).removesuffix(end) for name in names]
    return f"{start}{{{','.join(middles)}}}{end}" if start else ", ".join(names)


def join_with_and(items: Sequence[str]) -> str:
    """Join items as in "a, b and c"."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else items[0]


def group_similar_changes(changes: Sequence[Change]) -> dict[tuple[str, str], list[Change]]:
    """Group the changes that differ only in their case. Each key is a name and a detail without the case."""
    groups = defaultdict(list)
    for change in changes:
        detail = change.detail.replace(f"{change.case}, ", "") if change.case else change.detail
        if change.effect == "accepted":
            detail = f"{detail.rstrip('.')}. Accepted: {change.accepted}"
        groups[change.name.replace(change.case, ""), detail].append(change)
    return groups
