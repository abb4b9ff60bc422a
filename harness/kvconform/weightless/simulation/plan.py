"""The requests of a load. A run is a stretch of tokens that requests can share, as in traces/paths.py."""

from pathlib import Path
from typing import Any

import numpy as np


class TrafficPlan:
    def __init__(self, path: Path, output_token: int) -> None:
        stored = np.load(path)
        self._runs, self._ends, self._offsets = stored["runs"], stored["ends"], stored["offsets"].tolist()
        self._first_token = output_token + 1
        self.run_count = int(self._runs.max()) + 1
        self.arrivals: list[float] = stored["arrivals"].tolist()
        self.prompts: list[int] = stored["prompts"].tolist()
        self.outputs: list[int] = stored["outputs"].tolist()
        self.replies: list[int] = stored["replies"].tolist()
        """How much of each output is known, since a later prompt holds it."""
        self.sessions: list[int] = stored["sessions"].tolist()

    def path(self, index: int) -> tuple[Any, Any]:
        """The runs of a prompt and its reply, and the position at which it leaves each."""
        part = slice(self._offsets[index], self._offsets[index + 1])
        return self._runs[part], self._ends[part]

    def tokens(self, index: int, start: int, stop: int) -> list[int]:
        """A cache only compares tokens, so each is the number of its run."""
        runs, ends = self.path(index)
        # As objects, so that a long queue holds a pointer for each token, and not a number.
        numbers = (runs + self._first_token).astype(object)
        tokens: list[int] = np.repeat(numbers, np.diff(ends.clip(start, stop), prepend=start)).tolist()
        return tokens


class SeenPrefixes:
    """The prefixes that one place has met. It forgets none."""

    def __init__(self, plan: TrafficPlan) -> None:
        self._plan = plan
        self._reached = np.zeros(plan.run_count, dtype=np.int64)

    def add(self, index: int, length: int) -> None:
        runs, ends = self._plan.path(index)
        self._reached[runs] = np.maximum(self._reached[runs], np.minimum(ends, length))

    def longest(self, index: int) -> int:
        runs, ends = self._plan.path(index)
        reached = np.minimum(self._reached[runs], ends)
        return int(reached[reached > np.append(0, ends[:-1])].max(initial=0))
