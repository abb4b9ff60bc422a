"""Measures the wall time and peak memory of whole processes."""

import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

KVCONFORM = [sys.executable, "-m", "kvconform"]
_COPY_AND_HASH = """
import hashlib, sys
digest = hashlib.sha256()
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb") as copy:
    while chunk := source.read(2**20):
        digest.update(chunk)
        copy.write(chunk)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float


def _memory(process: psutil.Process, has_forks: bool) -> int:
    """Return the memory of a process and its children, in bytes.

    With `has_forks`, shared pages are counted only once, which is slow.
    """
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        return sum(one.memory_full_info().pss if has_forks else one.memory_info().rss for one in family)
    return 0


def run_once(command: list[str], has_forks: bool = False) -> Cost:
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _memory(process, has_forks))
            with suppress(psutil.TimeoutExpired):
                process.wait(2 if has_forks else 0.02)
    if process.returncode:
        sys.exit(f"failed with status {process.returncode}: {command}")
    return Cost(time.perf_counter() - start, peak / 2**20)


def measure(command: list[object], output: Path | None = None, repeats: int = 3) -> Cost:
    """Return a command's median time and highest memory.

    `output` is deleted before each run, because overwriting a large file takes time too.
    """
    costs = []
    for _ in range(repeats):
        if output:
            output.unlink(missing_ok=True)
        costs.append(run_once([str(word) for word in command]))
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_mib for cost in costs))


def copy_and_hash(path: Path) -> Cost:
    """Time copying a file and hashing it with OpenSSL's SHA-256, in one pass and one process."""
    copy = path.with_suffix(".copy")
    cost = measure([sys.executable, "-c", _COPY_AND_HASH, path, copy], copy)
    copy.unlink()
    return cost
