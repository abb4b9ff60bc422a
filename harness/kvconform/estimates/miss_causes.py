"""Divides the prompt tokens that were not hits among the causes of a miss.

Each cause lies between two lengths of a request's prefix: how much of it was sent before, how much of that
was computed, and so on down to the hit. docs/guides/low-hit-rate.md describes the causes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from kvconform.layout import Layout
from kvconform.traces.trace import Ints

MissCause = Literal[
    "new",
    "prompt_change",
    "isolation",
    "not_yet_computed",
    "routing",
    "block_rounding",
    "state_not_kept",
    "evicted",
]
CAUSES: tuple[MissCause, ...] = get_args(MissCause)
"""A missed token belongs to the first of these that applies."""
CLIENT_CAUSES, SERVER_CAUSES = CAUSES[:3], CAUSES[3:]
TokensByCause = Mapping[MissCause, Ints]
"""For each cause, the number of tokens that each request missed because of it."""


@dataclass(frozen=True)
class PrefixLengths:
    """For each request, how many tokens of its prompt passed each step on the way to a hit."""

    prompt: Ints
    sent: Ints
    """An earlier request's prompt or reply began with these tokens."""
    computed_anywhere: Ints
    computed_here: Ints
    """The engine that got the request had computed these."""
    in_whole_blocks: Ints
    kept: Ints
    """These would have hit if the engine had never evicted anything."""
    hit: Ints


def missed_by_cause(lengths: PrefixLengths) -> dict[MissCause, Ints]:
    """Return each request's missed tokens by cause. With its hit, they add up to its prompt.

    A hit proves that its tokens passed every step, so each length is raised to the one below it.
    """
    steps: dict[MissCause, Ints] = {
        "evicted": np.minimum(lengths.kept, lengths.in_whole_blocks),
        "state_not_kept": lengths.in_whole_blocks,
        "block_rounding": lengths.computed_here,
        "routing": lengths.computed_anywhere,
        "not_yet_computed": lengths.sent,
        "new": lengths.prompt,
    }
    missed = {}
    below = np.minimum(lengths.hit, lengths.prompt)
    for cause, length in steps.items():
        reached = np.clip(length, below, lengths.prompt)
        missed[cause], below = reached - below, reached
    return missed


def in_whole_blocks(computed: Ints, prompts: Ints, layout: Layout) -> Ints:
    """Return the longest hits that the layout's blocks allow on these computed prefixes.

    A prompt's last token is always computed. With draft layers, a block is of use only if the tokens after it
    are known to be the same: because its hash covers them, or else because the next block matches too.
    """
    unit = layout.match_unit or layout.block_size
    ahead = 0
    if speculation := layout.speculation:
        ahead = speculation.hashed_ahead or (unit if speculation.has_draft_layers else 0)
    longest: Ints = np.maximum(np.minimum(computed, prompts - 1) - ahead, 0) // unit * unit
    return longest


def with_client_causes(missed: TokensByCause, changed: Ints, isolated: Ints) -> dict[MissCause, Ints]:
    """Move the new tokens that a volatile part or another cache scope kept from matching to those causes."""
    prompt_change = np.minimum(changed, missed["new"])
    isolation = np.minimum(isolated, missed["new"]) - prompt_change
    isolation = np.maximum(isolation, 0)
    new = missed["new"] - prompt_change - isolation
    return {**missed, "new": new, "prompt_change": prompt_change, "isolation": isolation}
