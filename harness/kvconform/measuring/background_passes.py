"""Sends the requests of long cases in the background, on a spare CPU core, before their checks run.

Each background pass gets a separate server, so it cannot change the hits of any other pass.
"""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.engines.pool import Starter
from kvconform.measuring.observation import Observation
from kvconform.measuring.served import ServedEvidence
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

# Rough time costs, measured in steps of a weightless engine. One step produces one output token.
_STEPS_PER_REQUEST = 40
_PROMPT_TOKENS_PER_STEP = 50
_STEPS_PER_SERVER_START = 15_000


def _steps_to_send(trace: Trace) -> float:
    prefill_steps = trace.input_lengths.sum() / _PROMPT_TOKENS_PER_STEP
    return float(len(trace) * _STEPS_PER_REQUEST + prefill_steps + trace.output_lengths.sum())


def worth_a_separate_server(traces: Mapping[Case, Trace]) -> Iterator[Case]:
    """Yield the cases to send in the background, given all cases in the order of their checks.

    Both such a case and the cases before it take longer to send than another server takes to start.
    """
    steps_before = 0.0
    for case, trace in traces.items():
        steps = _steps_to_send(trace)
        # Cases with a KV connector stay in the foreground, since their checks read the server's log.
        if min(steps, steps_before) > _STEPS_PER_SERVER_START and not case.deployment.connector:
            yield case
        steps_before += steps


@dataclass(frozen=True)
class _Pass:
    """A background pass that is queued, running or finished."""

    observed: Future[Observation]
    next_may_begin: threading.Event


class BackgroundPasses:
    """A queue of cases that are sent sequentially in the background, each to a new server.

    One pass runs beside the checks. While the checks wait for it, the next pass runs in their place.
    """

    def __init__(self, start: Starter) -> None:
        self._start = start
        self._threads = ThreadPoolExecutor(2)
        self._passes: dict[Case, _Pass] = {}
        self._last: _Pass | None = None
        self._state = threading.Condition()
        self._working = 0
        self._is_paused = False
        self._is_stopped = False

    def add(self, prepared: PreparedCase) -> None:
        queued = _Pass(self._threads.submit(self._send, prepared, self._last), threading.Event())
        queued.observed.add_done_callback(lambda _: queued.next_may_begin.set())
        self._last = self._passes[prepared.case] = queued

    def take(self, case: Case) -> Observation | None:
        """Wait for the case's background pass and return its result. Return None if it was never queued."""
        if not (queued := self._passes.pop(case, None)):
            return None
        queued.next_may_begin.set()
        return queued.observed.result()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause all background work inside this block, so that it cannot disturb a latency measurement."""
        try:
            with self._state:
                self._is_paused = True
                self._state.wait_for(lambda: not self._working)
            yield
        finally:
            with self._state:
                self._is_paused = False
                self._state.notify_all()

    def stop(self) -> None:
        self._is_stopped = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _work_slot(self) -> Iterator[None]:
        """Wait until background work is allowed, and then keep `paused` from starting inside this block."""
        with self._state:
            self._state.wait_for(lambda: not self._is_paused)
            if self._is_stopped:
                raise CancelledError
            self._working += 1
        try:
            yield
        finally:
            with self._state:
                self._working -= 1
                self._state.notify_all()

    def _pausable(self, bodies: Sequence[Document]) -> Generator[Document, None, None]:
        """Yield the request bodies, allowing a pause or a stop between any two of them."""
        for body in bodies:
            with self._work_slot():
                yield body

    def _send(self, prepared: PreparedCase, previous: _Pass | None) -> Observation:
        if previous:
            previous.next_may_begin.wait()
        with ExitStack() as stack:
            with self._work_slot():
                target = stack.enter_context(self._start(prepared.case.deployment))()
            return ServedEvidence(
                prepared, target, pace=lambda bodies: stack.enter_context(closing(self._pausable(bodies)))
            ).sequential_pass()
