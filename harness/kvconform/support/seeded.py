"""A seeded random number generator (SplitMix64) whose output never changes.

A library's generator may change between releases, which would change stored prompts and snapshots.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
STEP = np.uint64(0x9E3779B97F4A7C15)


def mix(values: Keys) -> Keys:
    """Return the SplitMix64 hash of each value."""
    mixed = values ^ (values >> np.uint64(30))
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def seed_key(purpose: str, seed: int) -> np.uint64:
    """Return the 64-bit key of a seed, which is different for each `purpose`."""
    return np.uint64(int.from_bytes(hashlib.sha256(f"{purpose}:{seed}".encode()).digest()[:8], "little"))


class RandomStream:
    """A reproducible stream of random integers.

    It draws no floats, because floating-point functions differ in their last bit between machines.
    """

    def __init__(self, purpose: str, seed: int) -> None:
        self._key = seed_key(purpose, seed)
        self._drawn = 0

    def keys(self, count: int) -> Keys:
        """Return the next `count` random 64-bit integers."""
        counters = np.arange(self._drawn + 1, self._drawn + count + 1, dtype=np.uint64)
        self._drawn += count
        return mix(counters * STEP + self._key)

    def below(self, bound: int, count: int) -> NDArray[np.int64]:
        """Return `count` random integers from 0 to `bound - 1`."""
        return (self.keys(count) % np.uint64(bound)).astype(np.int64)

    def between(self, low: int, high: int) -> int:
        """Return one random integer from `low` to `high`, both included."""
        return low + int(self.below(high - low + 1, 1)[0])
