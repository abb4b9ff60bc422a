"""Sends the requests of long cases in the background, on a spare CPU core, before their checks run.

Each background pass gets a separate server, so it cannot change the hits of any other pass.
"""

import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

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


def is_worth_a_separate_server(trace: Trace) -> bool:
    """Return whether sending the trace takes longer than starting another server for it."""
    prefill_steps = trace.input_lengths.sum() / _PROMPT_TOKENS_PER_STEP
    return bool(
        len(trace) * _STEPS_PER_REQUEST + prefill_steps + trace.output_lengths.sum() > _STEPS_PER_SERVER_START
    )


class BackgroundPasses:
    """A queue of cases that one background thread sends sequentially, each to a new server."""

    def __init__(self, start: Starter) -> None:
        self._start = start
        self._thread = ThreadPoolExecutor(1)
        self._passes: dict[Case, Future[Observation]] = {}
        self._working = threading.Lock()
        self._may_work = threading.Event()
        self._may_work.set()
        self._is_stopped = False

    def add(self, prepared: PreparedCase) -> None:
        self._passes[prepared.case] = self._thread.submit(self._send, prepared)

    def take(self, case: Case) -> Observation | None:
        """Return the result of the case's background pass, waiting for the pass to finish if it is running.

        Return None if the pass was never queued or has not begun. A pass that has not begun is cancelled.
        """
        future = self._passes.pop(case, None)
        if future is None or future.cancel():
            return None
        return future.result()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause all background work inside this block, so that it cannot disturb a latency measurement."""
        self._may_work.clear()
        try:
            with self._working:
                yield
        finally:
            self._may_work.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _work_slot(self) -> Iterator[None]:
        """Wait until background work is allowed, and then keep `paused` from starting inside this block."""
        self._may_work.wait()
        if self._is_stopped:
            raise CancelledError
        with self._working:
            yield

    def _pausable(self, bodies: Sequence[Document]) -> Generator[Document, None, None]:
        """Yield the request bodies, allowing a pause or a stop between any two of them."""
        for body in bodies:
            with self._work_slot():
                yield body

    def _send(self, prepared: PreparedCase) -> Observation:
        with ExitStack() as stack:
            with self._work_slot():
                target = stack.enter_context(self._start(prepared.case.deployment))()
            return ServedEvidence(
                prepared, target, pace=lambda bodies: stack.enter_context(closing(self._pausable(bodies)))
            ).sequential_pass()
