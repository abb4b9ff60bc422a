"""What both drivers give of a case. served.py and simulated.py implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from kvconform.cases.prepared import PreparedCase
from kvconform.deployments.deployment import Deployment
from kvconform.engines.vllm.description import EngineDescription
from kvconform.measuring.observation import Observation
from kvconform.records.record import CaseRecord
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

Pace = Callable[[Sequence[Document]], Iterable[Document]]
"""Hands out a pass's requests. It may wait before each, or end the pass by raising."""


class Evidence(ABC):
    """One case on one started engine. Nothing is sent until it is asked for, and nothing is sent twice."""

    prepared: PreparedCase
    trace: Trace
    """The case's traffic, with the replies that later prompts hold."""
    description: EngineDescription
    started_as: Deployment | None
    """The deployment with every flag that it was given. None for the user's running server."""
    rules: str
    """The vLLM release whose rules an estimate assumes."""
    observations: list[Observation]
    """Those of the case's own traffic so far. The record has the hits of the first."""
    failure: Exception | None = None
    """Why sending the case's own traffic gave no observation."""

    @abstractmethod
    def observe(self, seeds: int = 1, follows_kv: bool = True) -> None:
        """Send the case's own traffic. It is sent once for each seed only if a seed can change its hits."""

    @property
    @abstractmethod
    def progress(self) -> int:
        """A number that grows whenever more has been measured."""

    @abstractmethod
    def with_own_measurements(self, record: CaseRecord) -> CaseRecord:
        """Add to a record what only this driver measures, such as latencies."""
