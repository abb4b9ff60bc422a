"""Long passes, sent ahead of their checks on a spare core. Each has its own server, so no hit changes."""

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

# Costs in a weightless engine's steps, each of which gives one output token.
_STEPS_FOR_A_REQUEST = 40
_PROMPT_TOKENS_IN_A_STEP = 50
_STEPS_FOR_A_SERVER = 15_000


def is_worth_a_server(trace: Trace) -> bool:
    prefill = trace.input_lengths.sum() / _PROMPT_TOKENS_IN_A_STEP
    return bool(
        len(trace) * _STEPS_FOR_A_REQUEST + prefill + trace.output_lengths.sum() > _STEPS_FOR_A_SERVER
    )


class BackgroundPasses:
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
        """None if its pass has not begun, which it then never will."""
        begun = self._passes.pop(case, None)
        return None if begun is None or begun.cancel() else begun.result()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For measuring times."""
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
    def _turn(self) -> Iterator[None]:
        self._may_work.wait()
        if self._is_stopped:
            raise CancelledError
        with self._working:
            yield

    def _in_turns(self, bodies: Sequence[Document]) -> Generator[Document, None, None]:
        for body in bodies:
            with self._turn():
                yield body

    def _send(self, prepared: PreparedCase) -> Observation:
        with ExitStack() as stack:
            with self._turn():
                target = stack.enter_context(self._start(prepared.case.deployment))()
            return ServedEvidence(
                prepared, target, pace=lambda bodies: stack.enter_context(closing(self._in_turns(bodies)))
            ).in_turn()
