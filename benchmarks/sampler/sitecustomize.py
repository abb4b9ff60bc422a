"""On an engine's PYTHONPATH, this samples whose code uses the CPU in each run of a load."""

import json
import os
import resource
import signal
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import NoReturn

_INTERVAL_S = 0.004
_samples: Counter[str] = Counter()
_exit = os._exit


def _sample(_: int, frame: FrameType | None) -> None:
    """Count a sample for the innermost vLLM or kvconform frame, so a library's time goes to its caller."""
    while frame and not any(
        name in frame.f_code.co_filename for name in ("/vllm/", "/kvconform_weightless/")
    ):
        frame = frame.f_back
    _samples["vllm" if frame and "/vllm/" in frame.f_code.co_filename else "kvconform"] += 1


def _start() -> None:
    _samples.clear()
    signal.signal(signal.SIGPROF, _sample)
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL_S, _INTERVAL_S)


def _save_and_exit(status: int) -> NoReturn:
    if Path("request.json").exists():
        used = {
            "seconds": sum(os.times()[:2]),
            "peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        }
        Path("samples.json").write_text(json.dumps({**used, **_samples}))
    _exit(status)


os.register_at_fork(after_in_child=_start)
os._exit = _save_and_exit
