"""An engine's threads take long turns only while requests are sent alone."""

import os
import sys
import threading

from kvconform.weightless.thread_turns import set_turns


def test_long_turns_reach_other_threads_and_are_undone():
    has_ended = threading.Event()
    (thread := threading.Thread(target=has_ended.wait)).start()
    usual, seen = sys.getswitchinterval(), []
    for are_long in (True, True, False, True, False):
        set_turns(are_long)
        seen.append((round(sys.getswitchinterval() / usual), os.sched_getscheduler(thread.native_id)))
    has_ended.set()
    long, short = (10, os.SCHED_BATCH), (1, os.SCHED_OTHER)
    assert seen == [long, long, short, long, short]
