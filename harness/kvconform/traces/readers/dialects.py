"""Mooncake rows that can be read in two ways. Where the rows do not tell which, a flag must."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.traces.paths import TokenTree
from kvconform.traces.readers.entries import Entry
from kvconform.traces.readers.time_bases import EPOCH_TICKS
from kvconform.traces.trace import Ints, Request, RequestTokens, Trace, build_token_trace, refuse_oversized

_BLOCK_SIZE = 16
_SHORTEST_MEAN_GAP_MS = 5


def look_like_seconds(times: Sequence[float]) -> bool:
    """Of sorted times that should be milliseconds."""
    is_dense = times[-1] - times[0] < _SHORTEST_MEAN_GAP_MS * (len(times) - 1)
    return is_dense and times[0] < EPOCH_TICKS and any(time % 1 for time in times)


def doubts(entries: list[Entry], has_time_unit: bool, tells_turns: bool) -> Iterator[str]:
    if not (has_time_unit or entries[0].ticks_per_second) and look_like_seconds(
        [one.time for one in entries]
    ):
        yield (
            "its times should be milliseconds, but look like seconds. "
            "Say which with --trace-time-unit s or ms, or with time_unit in a case."
        )
    latest: dict[Hashable, Entry] = {}
    repeats = []
    for entry in (entry for entry in entries if entry.session is not None and not entry.is_whole):
        if before := latest.get(entry.session):
            is_longer = entry.input_length > before.input_length
            repeats.append(entry.block_ids[:1] == before.block_ids[:1] if entry.block_ids else is_longer)
        latest[entry.session] = entry
    if not tells_turns and 2 * sum(repeats) < len(repeats):
        yield (
            "the rows of a session look like new turns only. --trace-new-turns puts each after its session's "
            "history, and --no-trace-new-turns takes it as a whole prompt. In a case, give new_turns."
        )


def with_history(requests: list[Request], block_size: int) -> Trace:
    """Each prompt is its session's previous one, that one's output, and then the row's own tokens."""
    tree, whole, tokenized, total = TokenTree(), [], [], 0
    codes: dict[Hashable, int] = {}
    histories: dict[Hashable, Ints] = {}
    last_of = {request.session: serial for serial, request in enumerate(requests)}
    for serial, request in enumerate(requests):
        own, length = -1 - serial, request.input_length
        named = np.array([codes.setdefault(one, len(codes)) for one in request.block_ids], dtype=np.int64)
        turn = np.append(
            np.repeat(named, block_size)[:length], np.full(max(length - len(named) * block_size, 0), own)
        )
        prompt = np.append(histories.pop(request.session, turn[:0]), turn)
        if len(prompt) > limits.PROMPT_TOKENS:
            raise InputError(
                f"with its history, request {serial} is over the limit of {limits.PROMPT_TOKENS:,} tokens"
            )
        refuse_oversized((total := total + len(prompt)) // _BLOCK_SIZE, "with its history, the trace's start")
        if request.session is not None and last_of[request.session] > serial:
            histories[request.session] = np.append(prompt, np.full(request.output_length, own))
        whole.append(replace(request, input_length=len(prompt), block_ids=()))
        tokenized.append(RequestTokens(tree.add(prompt.astype(np.int32)), 0, serial))
    return build_token_trace(whole, tokenized, tree, _BLOCK_SIZE)
