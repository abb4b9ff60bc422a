"""The requests of a simulated load.

A "run" here is a range of tokens that requests can share, as in traces/paths.py.
"""

import heapq
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

_DEPTH_BITS = 24


def block_keys(last_tokens: Any, parent_key: int = 0) -> list[int]:
    """Return a number for each of a prompt's consecutive blocks, which is equal only for equal prefixes.

    A token's id names its run, and so everything before it. So the last token and the depth name a block.
    """
    first_depth = parent_key % 2**_DEPTH_BITS + 1
    depths = np.arange(first_depth, first_depth + len(last_tokens))
    keys: list[int] = ((np.asarray(last_tokens, dtype=np.int64) << _DEPTH_BITS) + depths).tolist()
    return keys


class TrafficPlan:
    """The arrival times, lengths, sessions and shared prefixes of the requests, read from `plan.npz`."""

    def __init__(self, path: Path, output_token: int, as_arrays: bool = False) -> None:
        """With `as_arrays`, a prompt is a NumPy array, and otherwise a list."""
        self._as_arrays = as_arrays
        stored = np.load(path)
        self._runs, self._ends = stored["runs"], stored["ends"]
        self._offsets = stored["offsets"].tolist()
        self._first_token = output_token + 1
        self.run_count = int(self._runs.max()) + 1
        self.arrivals: list[float] = stored["arrivals"].tolist()
        self.prompts: list[int] = stored["prompts"].tolist()
        self.outputs: list[int] = stored["outputs"].tolist()
        self.replies: list[int] = stored["replies"].tolist()
        """The number of each request's output tokens that are known, because a later prompt contains them."""
        self.sessions: list[int] = stored["sessions"].tolist()
        self._transfer_params: list[str] = json.loads(stored["transfer_params"].tobytes())

    def transfer_params(self, index: int) -> dict[str, Any]:
        """Return a new copy of a request's `kv_transfer_params`, which a KV connector may change."""
        text = self._transfer_params[index] if self._transfer_params else ""
        return json.loads(text) if text else {}

    def path(self, index: int) -> tuple[Any, Any]:
        """Return the runs of a request's prompt and reply, and the position at which it leaves each run."""
        part = slice(self._offsets[index], self._offsets[index + 1])
        return self._runs[part], self._ends[part]

    def blocks_by_run(self, index: int, block_size: int) -> dict[int, int]:
        """Return for each run how many of a prompt's whole blocks end in it, if any do."""
        runs, counts = self._block_counts(index, block_size)
        return dict(zip(runs[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True))

    def block_keys(self, index: int, block_size: int) -> list[int]:
        """Return the `block_keys` of a prompt's whole blocks."""
        runs, counts = self._block_counts(index, block_size)
        return block_keys(np.repeat(runs + self._first_token, counts))

    def _block_counts(self, index: int, block_size: int) -> tuple[Any, Any]:
        runs, ends = self.path(index)
        return runs, np.diff(np.minimum(ends, self.prompts[index]) // block_size, prepend=0)

    def prompt_key(self, index: int) -> tuple[int, int]:
        """Return a value that is equal for requests with the same prompt."""
        return self._last_prompt_runs[index], self.prompts[index]

    @cached_property
    def _last_prompt_runs(self) -> list[int]:
        return [self._run_at(index, length - 1) for index, length in enumerate(self.prompts)]

    def _run_at(self, index: int, position: int) -> int:
        runs, ends = self.path(index)
        return int(runs[ends.searchsorted(position, "right")])

    def shared_replies(self, series: list[int]) -> set[int]:
        """Return the requests whose reply may be part of a request of another series.

        `series` gives each request a number. Requests with the same number never run at the same time.
        """
        users = np.repeat(series, np.diff(self._offsets))
        some_user = np.zeros(self.run_count, dtype=np.int64)
        some_user[self._runs] = users
        shared_runs = set(self._runs[users != some_user[self._runs]].tolist())
        return {
            index
            for index, reply in enumerate(self.replies)
            if reply and self._run_at(index, self.prompts[index]) in shared_runs
        }

    def prompt(self, index: int) -> Any:
        """Return a request's prompt in the form that the release takes."""
        if self._as_arrays:
            return self._tokens(index, 0, self.prompts[index], np.int32)
        return self.tokens(index, 0, self.prompts[index])

    def tokens(self, index: int, start: int, stop: int) -> list[int]:
        """Return a request's token ids from `start` to `stop`."""
        # With Python objects, a long queue holds only a pointer per token instead of a new integer.
        tokens: list[int] = self._tokens(index, start, stop, object).tolist()
        return tokens

    def _tokens(self, index: int, start: int, stop: int, kind: type) -> Any:
        # A cache only compares tokens, so all tokens of a run have one id, made from the run's number.
        runs, ends = self.path(index)
        return np.repeat(
            (runs + self._first_token).astype(kind), np.diff(ends.clip(start, stop), prepend=start)
        )


class SeenPrefixes:
    """The set of all prefixes that one replica or rank has seen. Nothing is ever evicted from it."""

    def __init__(self, plan: TrafficPlan) -> None:
        self._plan = plan
        self._reached = np.zeros(plan.run_count, dtype=np.int64)

    def add(self, index: int, length: int) -> None:
        """Record the first `length` tokens of the request `index` as seen."""
        runs, ends = self._plan.path(index)
        self._reached[runs] = np.maximum(self._reached[runs], np.minimum(ends, length))

    def longest_match(self, index: int) -> int:
        """Return the length of the longest prefix of the request `index` that has been seen."""
        runs, ends = self._plan.path(index)
        reached = np.minimum(self._reached[runs], ends)
        return int(reached[reached > np.append(0, ends[:-1])].max(initial=0))


class PrefixesOverTime:
    """The prefixes that any engine has computed by some time, although the engines' clocks differ."""

    def __init__(self, plan: TrafficPlan) -> None:
        self._seen = SeenPrefixes(plan)
        self._later: list[tuple[float, int, int]] = []

    def add(self, index: int, length: int, time: float) -> None:
        heapq.heappush(self._later, (time, index, length))

    def longest_match(self, index: int, now: float) -> int:
        while self._later and self._later[0][0] <= now:
            self._seen.add(*heapq.heappop(self._later)[1:])
        return self._seen.longest_match(index)
