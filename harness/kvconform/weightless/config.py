"""The WorkerConfig of this process. It is read late, since an engine is forked after these imports."""

import functools
import os

import msgspec

from .protocol import WORKER_CONFIG_VARIABLE, WorkerConfig


def worker_config() -> WorkerConfig:
    return _parsed(os.environ.get(WORKER_CONFIG_VARIABLE, "{}"))


@functools.cache
def _parsed(text: str) -> WorkerConfig:
    return msgspec.json.decode(text, type=WorkerConfig)
