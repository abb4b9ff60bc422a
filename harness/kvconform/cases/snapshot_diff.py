"""Describing how a dataset differs from its snapshot, as a summary followed by pairs of old and new rows."""

import itertools
import re

_MAX_ROWS_SHOWN = 20
_ROW = re.compile(r"#(\d+)(?:-(\d+))? ")
_TOTALS = {"in": "Prompt tokens", "out": "Output tokens", "hit": "Ideal hit tokens"}

Rows = dict[int, str]
"""A snapshot's lines for requests, by the index of their first request."""


def snapshot_difference(old: str, new: str, is_hashed: bool) -> str:
    """Describe the change between two snapshot texts. `is_hashed` says whether the new one is hashed."""
    (old_header, old_rows), (new_header, new_rows) = _split_header_and_rows(old), _split_header_and_rows(new)
    changed = [index for index in sorted(old_rows | new_rows) if old_rows.get(index) != new_rows.get(index)]
    lines = [_summary(old_rows, new_rows, changed)]
    for key, label in _TOTALS.items():
        totals = [_total(rows, key) for rows in (old_rows, new_rows)]
        if not is_hashed and None not in totals:
            lines.append(f"{label}: {totals[0]:,} -> {totals[1]:,}")
    lines.append("In the pairs below, - is the snapshot and + is the dataset now.")
    header = [pair for pair in itertools.zip_longest(old_header, new_header) if pair[0] != pair[1]]
    for old_line, new_line in [
        *header,
        *((old_rows.get(index), new_rows.get(index)) for index in changed[:_MAX_ROWS_SHOWN]),
    ]:
        lines += [f"{sign}{line}" for sign, line in (("-", old_line), ("+", new_line)) if line is not None]
    if len(changed) > _MAX_ROWS_SHOWN:
        lines.append(
            f"{len(changed) - _MAX_ROWS_SHOWN:,} more rows differ and are not shown. "
            "To see them all, run --snapshot-update and then `git diff`."
        )
    return "\n".join(lines)


def _split_header_and_rows(text: str) -> tuple[list[str], Rows]:
    lines = text.splitlines()
    rows = {int(found[1]): line for line in lines if (found := _ROW.match(line))}
    return [line for line in lines if not _ROW.match(line)], rows


def _request_count(line: str) -> int:
    found = _ROW.match(line)
    assert found
    return int(found[2] or found[1]) - int(found[1]) + 1


def _summary(old: Rows, new: Rows, changed: list[int]) -> str:
    old_count, new_count = (sum(map(_request_count, rows.values())) for rows in (old, new))
    sizes = [
        min(_request_count(old[index]), _request_count(new[index]))
        for index in changed
        if index in old and index in new
    ]
    # Later rows each summarize many requests, and do not show which of those changed.
    count = f"up to {sum(sizes):,}" if any(size > 1 for size in sizes) else f"{sum(sizes):,}"
    return (
        f"Requests: {old_count:,} -> {new_count:,} ({count} changed, "
        f"{max(new_count - old_count, 0):,} added, {max(old_count - new_count, 0):,} removed)"
    )


def _total(rows: Rows, key: str) -> int | None:
    """Return the sum of one field over all rows, or None if a row has a hash instead of that number."""
    values = [re.search(rf" {key}=(\d+)\b", line) for line in rows.values()]
    return sum(int(value[1]) for value in values if value) if all(values) else None
