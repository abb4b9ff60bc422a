"""The interface of the two drivers that measure a case. served.py and simulated.py implement it."""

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
"""A function that yields a pass's requests. It may wait before each request, or raise to end the pass."""


class Evidence(ABC):
    """The measurements of one case on one started engine.

    Requests are sent only when a measurement is first asked for, and each measurement is made only once.
    """

    prepared: PreparedCase
    trace: Trace
    """The case's traffic, including the model replies that later prompts repeat."""
    description: EngineDescription
    started_as: Deployment | None
    """The deployment with all flags that the engine was started with. None for the user's running server."""
    rules: str
    """The vLLM release whose rules an estimate assumes."""
    observations: list[Observation]
    """The observations of the case's traffic so far. The run record stores the hits of the first one."""
    failure: Exception | None = None
    """The error that prevented an observation of the case's traffic, if there was one."""

    @abstractmethod
    def observe(self, seeds: int = 1, follows_kv: bool = True) -> None:
        """Send the case's traffic, and add the results to `observations`.

        A driver repeats the traffic for each of the `seeds` only if a seed can change the hits.
        """

    @property
    @abstractmethod
    def progress(self) -> int:
        """A number that grows whenever more has been measured."""

    @abstractmethod
    def with_driver_measurements(self, record: CaseRecord) -> CaseRecord:
        """Return the record with the measurements that only this driver makes, such as latencies."""
