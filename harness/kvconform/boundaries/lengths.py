"""Lists the prompt lengths that lie on and beside each unit of a layout."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvconform.layout import Layout
from kvconform.support.wording import count_text

_MULTIPLES = (1, 2, 3)
_BESIDE = (0, -1, 1)


@dataclass(frozen=True)
class BoundaryLength:
    """A prompt length, with a description of the boundary that it lies on or beside."""

    tokens: int
    description: str


def output_tokens(layout: Layout) -> int:
    """Return the shortest output for which a request takes a full decode step after its prefill."""
    return 2 + layout.speculative_tokens


def boundary_lengths(layout: Layout, longest: int) -> list[BoundaryLength]:
    """Return the lengths of at most `longest` tokens that the sweep sends, shortest first."""
    found: dict[int, BoundaryLength] = {}
    for position, name, offsets in _boundaries(layout):
        for offset in offsets:
            if 0 < position + offset <= longest:
                found.setdefault(position + offset, _beside(position, name, offset))
    return [found[tokens] for tokens in sorted(found)]


def _beside(position: int, name: str, offset: int) -> BoundaryLength:
    if offset:
        name += f" {'plus' if offset > 0 else 'minus'} {count_text(abs(offset), 'token')}"
    return BoundaryLength(position + offset, name)


def _boundaries(layout: Layout) -> Iterator[tuple[int, str, tuple[int, ...]]]:
    """Yield each boundary's position and name, and the offsets from it at which prompts end."""
    block = layout.block_size
    units = {block: "block"}
    if layout.cache_tier:
        units.setdefault(layout.tier_unit, "chunk")
    windows = sorted({group.window for group in layout.groups if group.window})
    for unit, noun in units.items():
        # The last multiple takes several prefill steps, in which sliding windows free their first blocks.
        for count in (*_MULTIPLES, max([layout.prefill_chunk, *windows]) // unit + 3):
            yield count * unit, f"{count_text(count, noun)} of {unit:,}", _around_a_unit(layout, unit)
    two_blocks = f"2 blocks of {block:,}"
    for size in sorted({group.block_size for group in layout.groups if group.block_size < block}):
        yield 2 * block + size, f"{two_blocks} and one group's block of {size:,}", _BESIDE
    if (match := layout.match_unit) and match < block:
        yield 2 * match, f"2 match units of {match:,}", _BESIDE
        yield 2 * block + match, f"{two_blocks} and a match unit of {match:,}", _BESIDE
        yield 3 * block - match, f"3 blocks of {block:,} less a match unit of {match:,}", _BESIDE
    for window in windows:
        yield window, f"the window of {window:,}", _BESIDE
        yield 2 * block + window, f"{two_blocks} and the window of {window:,}", _BESIDE
    for count in (1, 2):
        chunk = layout.prefill_chunk
        yield count * chunk, f"{count_text(count, 'prefill chunk')} of {chunk:,}", _BESIDE


def _around_a_unit(layout: Layout, unit: int) -> tuple[int, ...]:
    """Return the offsets at which the prompt, the output or the speculative tokens meet a unit's end."""
    output, speculative = output_tokens(layout), layout.speculative_tokens
    return *_BESIDE, -output, 1 - output, -speculative, speculative, speculative + 1, unit // 2
