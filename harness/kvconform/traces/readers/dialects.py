"""Handling of Mooncake traces that can be read in two ways, where a flag must say which is meant.

Times may be milliseconds or seconds, and a session's rows may be whole prompts or only the new turns.
"""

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
    """Return whether sorted times that should be milliseconds look more like seconds."""
    is_dense = times[-1] - times[0] < _SHORTEST_MEAN_GAP_MS * (len(times) - 1)
    return is_dense and times[0] < EPOCH_TICKS and any(time % 1 for time in times)


def find_ambiguities(entries: list[Entry], has_time_unit: bool, has_new_turns_option: bool) -> Iterator[str]:
    """Yield an error message for each ambiguity in a Mooncake trace that the user's options do not settle."""
    if not (has_time_unit or entries[0].ticks_per_second) and look_like_seconds(
        [entry.time for entry in entries]
    ):
        yield (
            "the trace's times should be milliseconds, but look like seconds. "
            "Give their unit with --trace-time-unit s or ms, or with time_unit in a case."
        )
    latest: dict[Hashable, Entry] = {}
    extends_previous = []
    for entry in (entry for entry in entries if entry.session is not None and not entry.is_whole_prompt):
        if previous := latest.get(entry.session):
            if entry.block_ids:
                extends_previous.append(entry.block_ids[:1] == previous.block_ids[:1])
            else:
                extends_previous.append(entry.input_length > previous.input_length)
        latest[entry.session] = entry
    if not has_new_turns_option and 2 * sum(extends_previous) < len(extends_previous):
        yield (
            "the rows of a session look like new turns only, not whole prompts. Give --trace-new-turns to "
            "put the session's history before each row, or --no-trace-new-turns to read each row as a whole "
            "prompt. In a case, set new_turns."
        )


def build_trace_with_history(requests: list[Request], block_size: int) -> Trace:
    """Build a trace from rows that hold only new turns, by prepending each session's history.

    Each prompt is the session's previous prompt, that prompt's output, and then the row's tokens.
    """
    tree = TokenTree()
    full_requests, tokenized = [], []
    total_tokens = 0
    codes: dict[Hashable, int] = {}
    histories: dict[Hashable, Ints] = {}
    last_in_session = {request.session: serial for serial, request in enumerate(requests)}
    for serial, request in enumerate(requests):
        unique_token = -1 - serial
        length = request.input_length
        block_codes = np.array(
            [codes.setdefault(block_id, len(codes)) for block_id in request.block_ids], dtype=np.int64
        )
        turn = np.append(
            np.repeat(block_codes, block_size)[:length],
            np.full(max(length - len(block_codes) * block_size, 0), unique_token),
        )
        prompt = np.append(histories.pop(request.session, turn[:0]), turn)
        if len(prompt) > limits.PROMPT_TOKENS:
            raise InputError(
                f"with its history, request {serial} is over the limit of {limits.PROMPT_TOKENS:,} tokens. "
                "If the rows are already whole prompts, give --no-trace-new-turns."
            )
        total_tokens += len(prompt)
        refuse_oversized(total_tokens // _BLOCK_SIZE, "with session histories added, the start of the trace")
        if request.session is not None and last_in_session[request.session] > serial:
            histories[request.session] = np.append(prompt, np.full(request.output_length, unique_token))
        full_requests.append(replace(request, input_length=len(prompt), block_ids=()))
        tokenized.append(RequestTokens(tree.add(prompt.astype(np.int32)), 0, serial))
    return build_token_trace(full_requests, tokenized, tree, _BLOCK_SIZE)
