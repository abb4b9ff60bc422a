"""Lets an engine's threads take longer turns, which saves the CPU time of switching at every short step.

That delays first tokens and new requests, so it is only for a request that is sent alone and is not timed.
"""

import functools
import os
import sys
import threading
from contextlib import suppress

_USUAL = sys.getswitchinterval(), os.sched_getscheduler(0)
_LONG = 0.05, os.SCHED_BATCH  # Under this policy, a thread that wakes does not interrupt another.


@functools.lru_cache(maxsize=1)  # Only a change of `are_long` has anything to do.
def set_turns(are_long: bool) -> None:
    interval_s, policy = _LONG if are_long else _USUAL
    sys.setswitchinterval(interval_s)
    for thread in threading.enumerate():
        with suppress(OSError):  # The thread may have ended, and some sandboxes have only the usual policy.
            os.sched_setscheduler(thread.native_id or 0, policy, os.sched_param(0))
