"""Which cases are sent in the background, and when."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from fake_engine import FakeEngine, serving
from kvconform.engines.choice import choose
from kvconform.engines.vllm.connect import connect
from kvconform.errors import EngineError
from kvconform.measuring.background_passes import BackgroundPasses, worth_a_separate_server
from kvconform.measuring.suite import Suite
from kvconform.options import Options
from kvconform.support.waiting import wait_until
from samples import CHAT, write_case

ROW = {"input_length": 33, "output_length": 1, "hash_ids": [1, 2, 3]}


class HeldServers:
    """Starts a fake server for each pass, once the test lets it."""

    def __init__(self, tokenizer, folder):
        self.tokenizer, self.folder = tokenizer, folder
        self.fakes, self.may_start, self.broken = [], threading.Semaphore(0), set()

    @contextmanager
    def start(self, deployment):
        number = len(self.fakes)
        self.fakes.append(fake := FakeEngine(self.tokenizer, self.folder / f"{number}.log"))
        assert self.may_start.acquire(timeout=60)
        if number in self.broken:
            raise EngineError("it died at start")
        with serving(fake) as url:
            yield lambda: connect(choose(None, None, url, None, None, 30), deployment.profile, 30)

    def stays_at(self, count):
        has_reached = wait_until(lambda: len(self.fakes) == count, 30)
        return has_reached and not wait_until(lambda: len(self.fakes) > count, 0.3)


@pytest.fixture
def queue(qwen, tmp_path):
    for name in "abc":
        write_case(tmp_path, name, CHAT, source={"block_size": 16, "requests": [ROW] * 2})
    suite, servers = Suite(Options(), tmp_path), HeldServers(qwen, tmp_path)
    passes = BackgroundPasses(servers.start)

    def add_all():
        for case in suite.cases:
            passes.add(suite.prepared(case, tmp_path))
        return suite.cases

    yield passes, servers, add_all
    passes.stop()


def test_one_pass_runs_beside_the_checks_and_a_second_while_they_wait(queue):
    passes, servers, add_all = queue
    first, *others = add_all()
    assert servers.stays_at(1)
    with ThreadPoolExecutor(1) as checks:
        taken = checks.submit(passes.take, first)
        assert servers.stays_at(2)
        servers.may_start.release(3)
        assert [taken.result().per_request, *(passes.take(case).per_request for case in others)] == [
            [0, 32]
        ] * 3
    assert passes.take(first) is None


def test_no_pass_runs_while_times_are_measured(queue):
    passes, servers, add_all = queue
    with passes.paused():
        cases = add_all()
        assert servers.stays_at(0)
    assert servers.stays_at(1)

    def sent_during_a_pause():
        with passes.paused():
            sent = sum(len(fake.bodies) for fake in servers.fakes)
            return wait_until(lambda: sum(len(fake.bodies) for fake in servers.fakes) > sent, 0.3)

    with ThreadPoolExecutor(1) as checks:
        pause = checks.submit(sent_during_a_pause)
        assert not wait_until(pause.done, 0.6)  # A server is still starting.
        servers.may_start.release(3)
        assert not pause.result()
    assert [passes.take(case).per_request for case in cases] == [[0, 32]] * 3


def test_a_pass_that_fails_or_is_never_taken_holds_up_no_other(queue):
    passes, servers, add_all = queue
    servers.broken.add(0)
    servers.may_start.release(3)
    first, _, third = add_all()
    assert passes.take(third).per_request == [0, 32]
    with pytest.raises(EngineError, match="it died at start"):
        passes.take(first)


def test_only_a_long_case_that_is_not_needed_at_once_gets_a_separate_server(tmp_path):
    sizes = {"a": (2, {}), "b": (400, {}), "c": (2, {}), "d": (400, {"lmcache": {}}), "e": (400, {})}
    for name, (count, keys) in sizes.items():
        write_case(tmp_path, name, CHAT, source={"block_size": 16, "requests": [ROW] * count}, **keys)
    suite = Suite(Options(), tmp_path)
    chosen = worth_a_separate_server({case: suite.workload(case).trace for case in suite.cases})
    assert [case.path.stem for case in chosen] == ["e"]
