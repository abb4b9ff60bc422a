"""vLLM's own CPU tier. It lives in the engine's process, so there is nothing to start or to ask."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from kvconform.cases.deployment import Deployment
from kvconform.cases.features import OFFLOAD_FLAG
from kvconform.errors import EngineError
from kvconform.estimates.offload import OffloadLayout
from kvconform.estimates.tiers import chunks_in
from kvconform.support.documents import Document
from kvconform.targets.held_kv import held_bytes_per_token
from kvconform.targets.metrics import Metrics
from kvconform.targets.target import Capability


@dataclass(frozen=True)
class OffloadTier:
    layout: OffloadLayout
    name: str = "its CPU tier"
    capabilities: frozenset[Capability] = frozenset()

    @property
    def request_fields(self) -> Document:
        return {}

    def hits_in(self, answer: Document) -> None:
        """Only vLLM's counters tell them apart."""

    def metrics(self) -> Metrics:
        return Metrics(())

    def lone_request(self) -> AbstractContextManager[None]:
        """A lookup waits for a block that is still being stored."""
        return nullcontext()

    def empty(self) -> None:
        """Other passes' blocks are the first to be evicted, so they act just like free room."""


class OffloadServer:
    def __init__(self, vllm: str, deployment: Deployment, real_bytes_per_token: int) -> None:
        request = deployment.offload
        assert request
        self._vllm, self._bytes_per_token = vllm, held_bytes_per_token(deployment)
        self._tokens = request.num_tokens or chunks_in(request.gib or 0, real_bytes_per_token, 1)

    @property
    def serve_flags(self) -> list[str]:
        return [f"{OFFLOAD_FLAG}={self._tokens * self._bytes_per_token / 2**30!r}"]

    @property
    def variables(self) -> dict[str, str]:
        return {}

    def tier(self, block_size: int) -> OffloadTier:
        if self._tokens < block_size:
            raise EngineError(f"a CPU tier of {self._tokens} tokens does not hold one block of {block_size}")
        return OffloadTier(OffloadLayout(self._vllm, block_size, self._tokens // block_size))

    def wait(self) -> None:
        """It is ready when vLLM is."""

    def stop(self) -> None:
        """It ends with vLLM."""
