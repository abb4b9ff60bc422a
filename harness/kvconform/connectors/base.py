"""All that kvconform asks of a tier. A new kind is one subclass of `Connector`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from kvconform.clients.http import HttpClient
from kvconform.clients.metrics import Metrics
from kvconform.estimates.estimate import TierModel
from kvconform.flags.variables import Variables
from kvconform.layout import Layout, TierLayout, tier_name
from kvconform.processes.runtime import Runtime
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

KINDS: dict[str, type["Connector"]] = {}
"""By the key with which a case asks for one."""


@dataclass(frozen=True)
class ConnectorConfig:
    """What a case asks for. With no capacity, the tier has ample room."""

    kind: type["Connector"]
    gib: float | None = None
    num_tokens: int | None = None
    num_chunks: int | None = None
    transfer_mode: str | None = None
    args: tuple[str, ...] = ()
    """Of its own server."""
    config: str | None = None
    """The team's --kv-transfer-config, as JSON."""
    is_as_written: bool = field(default=False, compare=False)
    """Its size too is that of the team's flags, and not of a key."""

    @property
    def package(self) -> str | None:
        return "lmcache" if "LMCacheConnector" in (self.config or "") else self.kind.package

    @property
    def counts_the_last_token(self) -> bool:
        """Whether one of its connectors reports a prompt that it supplied in full as fully cached."""
        parts = [kind for kind in KINDS.values() if f'"{kind.connector}"' in (self.config or "")]
        return any(kind.rules.counts_the_last_token for kind in (self.kind, *parts))

    @property
    def name(self) -> str:
        size = f" of {self.gib:g} GiB{' for each GPU' * self.kind.is_sized_for_one_gpu}" if self.gib else ""
        return tier_name(self.kind.key).replace("the CPU", "a CPU") + size

    def resized(self, gib: float | None = None, num_tokens: int | None = None) -> "ConnectorConfig":
        return replace(self, gib=gib, num_tokens=num_tokens, num_chunks=None, is_as_written=False)

    @property
    def is_ample(self) -> bool:
        return not (self.gib or self.num_tokens or self.num_chunks)


@dataclass(frozen=True)
class ConnectorSite:
    """Where a tier of ours is started, and with which sizes."""

    request: ConnectorConfig
    tokens: int | None
    """Its capacity. None for ample room."""
    bytes: int | None
    """The same in the model's own KV, of all GPUs."""
    gpus: int
    is_clocked: bool
    runtime: Runtime
    folder: Path
    plugin: Path
    env: Variables


@dataclass(frozen=True)
class RemoteServer:
    """Someone else's vLLM, and what its user has said of it."""

    client: HttpClient
    lmcache: str | None
    lmcache_url: str | None


@dataclass(frozen=True)
class HitsBySource:
    local: int
    external: int


class Connector:
    """The defaults are those of a tier in the engine's own process, which only vLLM's counters tell of."""

    key: ClassVar[str]
    connector: ClassVar[str] = ""
    """Its name in --kv-transfer-config, if it runs in the engine's process."""
    rules: ClassVar[TierModel]
    package: ClassVar[str | None] = None
    """The one that must be installed beside vLLM."""
    has_own_server: ClassVar[bool] = False
    """It then outlives vLLM and its resets, and tells its hits in each answer."""
    chunk_tokens: ClassVar[int] = 1
    """What its capacity is counted in."""
    is_sized_for_one_gpu: ClassVar[bool] = False

    serve_flags: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    """These two connect a vLLM of ours to it."""
    request_fields: Mapping[str, object] = {}
    """What a request must hold for `hits_in` to read its answer."""
    client: HttpClient | None = None
    lookup_logs: Path | None = None
    beside_each_replica: Sequence[str] | None = None
    """Under load, the arguments of its server, of which each run starts its own."""

    def __init_subclass__(cls) -> None:
        if "key" in vars(cls):
            KINDS[cls.key] = cls

    @classmethod
    def start(cls, site: ConnectorSite) -> AbstractContextManager[Self]:
        """Without waiting for it, so that vLLM can start meanwhile."""
        raise NotImplementedError

    @classmethod
    def find(cls, remote: RemoteServer) -> Self | None:
        """The tier of this kind that is behind a running server."""
        return None

    def layout(self, block_size: int) -> TierLayout:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return tier_name(self.key)

    def wait(self, has_engine_failed: Callable[[], bool]) -> None:
        """Until it is ready, which may take the engine."""

    def require_fit(self, layout: Layout) -> None:
        """Raises Unsupported where it cannot serve such an engine."""

    def hits_in(self, answer: Document) -> HitsBySource | None:
        return None

    def metrics(self) -> Metrics:
        return Metrics(())

    @contextmanager
    def lone_request(self) -> Iterator[None]:
        """Around a request that is sent alone. At the exit, it has stored and evicted all that it will."""
        yield

    def empty(self) -> None:
        """As far as an earlier pass's chunks could change a later one's hits."""

    def locked_chunks(self) -> int:
        """Those that stay locked, once locks that are about to go have had their time. Needs `client`."""
        raise NotImplementedError

    def lookups(self, pass_name: str) -> Trace:
        """What it logged of one pass, read as any user's log would be. Needs `lookup_logs`."""
        raise NotImplementedError


def with_tier(layout: Layout, tier: Connector | None) -> Layout:
    return msgspec.structs.replace(layout, tiers=(tier.layout(layout.block_size),) if tier else ())
