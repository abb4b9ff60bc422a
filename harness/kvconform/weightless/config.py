"""Reads this process's `WorkerConfig` on demand, because engines are forked after the imports."""

import functools
import os

import msgspec

from .protocol import WORKER_CONFIG_VARIABLE, WorkerConfig


def worker_config() -> WorkerConfig:
    return _parse(os.environ.get(WORKER_CONFIG_VARIABLE, "{}"))


@functools.cache
def _parse(text: str) -> WorkerConfig:
    return msgspec.json.decode(text, type=WorkerConfig)
