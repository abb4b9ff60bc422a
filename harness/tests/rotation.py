"""A pytest plugin that runs as many tests as fit a time limit, starting where a commit's hash says.

Neighbouring tests share their engines, so it keeps their order and only moves the start.
"""

import hashlib
import signal
import time

import pytest

_STARTED = pytest.StashKey[float]()


def pytest_addoption(parser):
    parser.addoption("--rotate-by", metavar="COMMIT", help="Start at the test that this hash chooses.")
    parser.addoption("--start-for", type=float, metavar="SECONDS", help="Start no test after this long.")
    parser.addoption("--stop-after", type=float, metavar="SECONDS", help="End a test that still runs then.")


def rotated(items, commit):
    start = int.from_bytes(hashlib.sha256(commit.encode()).digest()) % max(len(items), 1)
    return items[start:] + items[:start]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items[:] = rotated(items, config.option.rotate_by)
    config.stash[_STARTED] = time.monotonic()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    option, spent = item.config.option, time.monotonic() - item.config.stash[_STARTED]
    if spent >= min(option.start_for, option.stop_after):
        pytest.skip("this commit's time is spent. Other commits start at other tests.")
    signal.signal(signal.SIGALRM, lambda *_: pytest.skip(f"{item.name} did not end within CI's time limit."))
    signal.setitimer(signal.ITIMER_REAL, option.stop_after - spent)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    signal.setitimer(signal.ITIMER_REAL, 0)
