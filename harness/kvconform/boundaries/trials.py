"""Builds the trials of a boundary sweep. A trial is two or three requests that share a new prefix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from kvconform.boundaries.lengths import BoundaryLength, boundary_lengths, output_tokens
from kvconform.estimates.lower_bounds import blocks_at_most, tier_chunks_at_most
from kvconform.layout import Layout
from kvconform.traces.paths import Ints, TokenTree
from kvconform.traces.trace import Request, RequestTokens, Trace, build_token_trace

# Any vocabulary has these ids. Each trial's prefix and each ending repeats an id that nothing else has.
_FIRST_ENDING_TOKEN, _FIRST_PREFIX_TOKEN = 300, 310
# LMCache's server evicts at 80% of its capacity, so only the rest is certainly free for a trial.
_FREE_TIER_SHARE = 0.2


class CachePath(Enum):
    """The way by which a trial's later requests get the KV of its first."""

    GPU = "the GPU's cache"
    TIER = "the tier"
    """The GPU's cache is emptied after the first request."""

    def unit_in(self, layout: Layout) -> int:
        """Return the tokens in whose multiples this path supplies a prefix."""
        return layout.tier_unit if self is CachePath.TIER else layout.block_size


class Role(Enum):
    """How a request relates to the first of its trial. Each value names the request in a message."""

    FIRST = "the prompt"
    REPEAT = "a repeat of the prompt"
    EXTENSION = "an extension of the prompt"
    START = "the start of the prompt"
    BRANCH = "a prompt with the same prefix and another ending"


@dataclass(frozen=True)
class TrialRequest:
    """One request of a trial: some tokens of the trial's prefix, and then an ending."""

    role: Role
    prefix: int
    output: int
    ending: int = 0
    ending_number: int = 0
    """Which ending this is. Ending 0 begins with the reply to the bare prefix, like a conversation's turn."""
    had_room: bool = False
    """True if the trial's earlier requests fit in the cache together, so that none can have been evicted."""

    @property
    def length(self) -> int:
        return self.prefix + self.ending


@dataclass(frozen=True)
class Trial:
    """Requests that are sent one at a time, to probe one length through one path."""

    path: CachePath
    boundary: BoundaryLength
    requests: tuple[TrialRequest, ...]

    @property
    def key(self) -> tuple[int, tuple[Role, ...]]:
        """A value that is equal for the trials that differ only in their path."""
        return self.boundary.tokens, tuple(request.role for request in self.requests)


def trials_for(layout: Layout, longest: int) -> list[Trial]:
    """Return the trials of each path that a layout has, with requests of at most `longest` tokens in all."""
    paths = [CachePath.GPU] if layout.prefix_caching or not layout.cache_tier else []
    if layout.cache_tier and not layout.cache_tier.selective_setting:
        paths.append(CachePath.TIER)
    trials = [
        Trial(path, boundary, requests)
        for boundary in boundary_lengths(layout, longest)
        for path in paths
        for requests in _trials_at(boundary.tokens, path, layout)
        if all(request.length + request.output <= longest for request in requests)
    ]
    if longest == layout.longest_request:
        trials += [Trial(path, *trial) for path in paths for trial in _trials_at_the_maximum(layout)]
    return list(_with_room_marked(trials, layout))


def _trials_at(length: int, path: CachePath, layout: Layout) -> Iterator[tuple[TrialRequest, ...]]:
    """Yield the requests of each trial at one length."""
    output = output_tokens(layout)
    unit = path.unit_in(layout)
    if path is CachePath.TIER and length + output < unit:
        return
    first = TrialRequest(Role.FIRST, length, output)
    repeat = TrialRequest(Role.REPEAT, length, output)
    extension = TrialRequest(Role.EXTENSION, length, output, output + unit)
    yield first, repeat, extension
    yield first, extension
    is_beside_a_unit = length > unit + 1 and (length + 1) % unit <= 2
    if is_beside_a_unit and path is CachePath.TIER and layout.prefix_caching:
        # The start returns to the GPU's cache first, so that the tier has to extend a hit.
        yield first, TrialRequest(Role.START, unit + 1, output), repeat
    if is_beside_a_unit and (path is CachePath.GPU or layout.resumes_anywhere):
        ending = 2 * unit + max(group.window or 0 for group in layout.groups)
        branch = TrialRequest(Role.BRANCH, length, output, ending)
        yield tuple(replace(branch, role=role, ending_number=number) for number, role in _BRANCHES)


_BRANCHES = (1, Role.FIRST), (2, Role.BRANCH), (3, Role.BRANCH)


def _trials_at_the_maximum(layout: Layout) -> Iterator[tuple[BoundaryLength, tuple[TrialRequest, ...]]]:
    """Yield a trial with the longest prompt, and one whose output ends at the maximum length."""
    longest, output = layout.longest_request, output_tokens(layout)
    name = f"the maximum length of {longest:,}"
    if (length := longest - 1) > 0:
        first = TrialRequest(Role.FIRST, length, 1)
        yield BoundaryLength(length, f"{name} minus 1 token"), (first, replace(first, role=Role.REPEAT))
    if (length := (longest - 2 * output) // layout.block_size * layout.block_size) > 0:
        extension = TrialRequest(Role.EXTENSION, length, output, longest - output - length)
        first = TrialRequest(Role.FIRST, length, output)
        yield BoundaryLength(length, f"the last whole block before {name}"), (first, extension)


def _with_room_marked(trials: Sequence[Trial], layout: Layout) -> Iterator[Trial]:
    """Yield the trials with `had_room` set on each request whose predecessors fit in its path's cache."""
    tier = layout.cache_tier
    chunks_so_far = 0
    for trial in trials:
        totals = np.array([request.length + request.output for request in trial.requests])
        if trial.path is CachePath.GPU:
            sizes, capacity = blocks_at_most(totals, layout), layout.num_blocks and layout.num_blocks - 1
        else:
            assert tier
            sizes = tier_chunks_at_most(totals, layout)
            capacity = tier.num_chunks and int(tier.num_chunks * _FREE_TIER_SHARE)
        used = np.cumsum(sizes) - sizes
        if tier and tier.evicts_by_other_rule:
            # Such a tier may evict a new chunk first, so it is relied on only while it is far from full.
            used += chunks_so_far if trial.path is CachePath.TIER else 0
            chunks_so_far += int(tier_chunks_at_most(totals, layout).sum())
        requests = [
            replace(request, had_room=capacity is None or size <= capacity)
            for request, size in zip(trial.requests, used.tolist(), strict=True)
        ]
        yield replace(trial, requests=tuple(requests))


def prompts_of(trials: Sequence[Trial]) -> Iterator[tuple[TrialRequest, Ints]]:
    """Yield each request of the trials, in order, with its prompt's token ids."""
    for number, trial in enumerate(trials):
        for request in trial.requests:
            ids = _FIRST_PREFIX_TOKEN + number, _FIRST_ENDING_TOKEN + request.ending_number
            yield request, np.repeat(ids, (request.prefix, request.ending))


def trace_of(trials: Sequence[Trial], block_size: int) -> Trace:
    """Return the trials' requests as one session, with the replies that the extensions repeat."""
    tree, requests, tokenized = TokenTree(), [], []
    for index, (request, prompt) in enumerate(prompts_of(trials)):
        reply = 0 if request.ending or request.role is Role.START else request.output
        requests.append(Request(0, request.length, request.output, session=0))
        path = tree.add(np.append(prompt, np.full(reply, _FIRST_ENDING_TOKEN)))
        tokenized.append(RequestTokens(path, reply, index))
    return build_token_trace(requests, tokenized, tree, block_size)


def after_emptying_the_gpu(trials: Sequence[Trial]) -> Iterator[int]:
    """Yield the index of each request before which the GPU's cache is emptied."""
    start = 0
    for trial in trials:
        if trial.path is CachePath.TIER:
            yield start + 1
        start += len(trial.requests)
