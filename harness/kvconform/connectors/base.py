"""The interface through which kvconform starts and observes a KV connector.

To support a new connector, write a subclass of `Connector`.
"""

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
from kvconform.layout import Layout, TierLayout, connector_name
from kvconform.processes.runtime import Runtime
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

CONNECTOR_KINDS: dict[str, type["Connector"]] = {}
"""Each `Connector` subclass, by the case key that selects it."""


@dataclass(frozen=True)
class ConnectorConfig:
    """The KV connector that a case asks for, with its settings. Without a capacity, it is unbounded."""

    kind: type["Connector"]
    gib: float | None = None
    num_tokens: int | None = None
    num_chunks: int | None = None
    transfer_mode: str | None = None
    args: tuple[str, ...] = ()
    """The command-line arguments of the connector's separate server, if it has one."""
    transfer_config: str | None = None
    """The user's --kv-transfer-config, as JSON."""
    is_from_user_flags: bool = field(default=False, compare=False)
    """True if the connector, including its capacity, comes from the user's flags and not from a case key."""

    @property
    def package(self) -> str | None:
        """The Python package that must be installed beside vLLM for this connector, if any."""
        return "lmcache" if "LMCacheConnector" in (self.transfer_config or "") else self.kind.package

    @property
    def has_filesystem(self) -> bool:
        """True if vLLM's filesystem tier is behind the CPU tier."""
        return '"root_dir"' in (self.transfer_config or "")

    @property
    def can_be_shared(self) -> bool:
        """True if the connector has a tier outside the engine, which several replicas could use."""
        return self.kind.has_own_server or self.has_filesystem

    @property
    def counts_the_last_token(self) -> bool:
        """True if this connector, or one nested in it, counts the last token of a prompt as cached.

        Such a connector reports a prompt that it supplied in full as fully cached.
        """
        nested = [
            kind for kind in CONNECTOR_KINDS.values() if f'"{kind.connector}"' in (self.transfer_config or "")
        ]
        return any(kind.rules.counts_the_last_token for kind in (self.kind, *nested))

    @property
    def name(self) -> str:
        """The connector's name and capacity as reports show them, such as "a CPU tier of 40 GiB"."""
        name = connector_name(self.kind.key).replace("the CPU", "a CPU")
        if self.gib:
            name += f" of {self.gib:g} GiB"
            if self.kind.is_sized_for_one_gpu:
                name += " for each GPU"
        return f"{name} with a filesystem behind it" if self.has_filesystem else name

    def resized(self, gib: float | None = None, num_tokens: int | None = None) -> "ConnectorConfig":
        return replace(self, gib=gib, num_tokens=num_tokens, num_chunks=None, is_from_user_flags=False)

    @property
    def is_unbounded(self) -> bool:
        return not (self.gib or self.num_tokens or self.num_chunks)


@dataclass(frozen=True)
class ConnectorSite:
    """The config, sizes, folders and environment with which kvconform starts a KV connector."""

    config: ConnectorConfig
    tokens: int | None
    """The capacity in tokens. None for an unbounded cache."""
    bytes: int | None
    """The capacity in bytes of the real model's KV, summed over all GPUs."""
    gpus: int
    is_simulated: bool
    runtime: Runtime
    folder: Path
    plugin: Path
    env: Variables


@dataclass(frozen=True)
class RemoteServer:
    """A vLLM server that kvconform did not start, with the LMCache version and URL that the user gave."""

    client: HttpClient
    lmcache: str | None
    lmcache_url: str | None


@dataclass(frozen=True)
class HitsBySource:
    """The tokens of one prompt that vLLM's prefix cache found, and the tokens that the KV connector found."""

    local: int
    external: int


class Connector:
    """A KV connector as kvconform starts, configures and observes it. Each kind is a subclass.

    The defaults suit a connector that runs in the engine's process and shows only in vLLM's counters.
    """

    key: ClassVar[str]
    """The case key that selects this connector."""
    connector: ClassVar[str] = ""
    """The connector's name in --kv-transfer-config, if it runs in the engine's process."""
    rules: ClassVar[TierModel]
    """The cache model that estimates the connector's hits."""
    package: ClassVar[str | None] = None
    """The Python package that must be installed beside vLLM, if any."""
    has_own_server: ClassVar[bool] = False
    """True if the cache is in a separate server, which survives vLLM's restarts and resets.

    Such a connector reports its hits in each response.
    """
    chunk_tokens: ClassVar[int] = 1
    """The tokens in one chunk, which is the unit of the connector's capacity."""
    is_sized_for_one_gpu: ClassVar[bool] = False

    serve_flags: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    """The environment variables that, with `serve_flags`, make a weightless server use this connector."""
    transfer_params: Mapping[str, object] = {}
    """The `kv_transfer_params` for each request, such as those that make a response report its hits."""
    client: HttpClient | None = None
    lookup_logs: Path | None = None
    replica_server_args: Sequence[str] | None = None
    """In a simulation, the arguments of the cache server that each run starts."""

    def __init_subclass__(cls) -> None:
        if "key" in vars(cls):
            CONNECTOR_KINDS[cls.key] = cls

    @classmethod
    def start(cls, site: ConnectorSite) -> AbstractContextManager[Self]:
        """Start the connector without waiting until it is ready, so that vLLM can start at the same time."""
        raise NotImplementedError

    @classmethod
    def find(cls, remote: RemoteServer) -> Self | None:
        """Return the connector of this kind that a running vLLM server uses, or None if it has none."""
        return None

    def layout(self, block_size: int) -> TierLayout:
        """Return the kind, version, chunk size and capacity of the connector's cache."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return connector_name(self.key)

    def wait_until_ready(self, has_engine_failed: Callable[[], bool]) -> None:
        """Wait until the connector is ready. That may depend on the engine, so stop if the engine fails."""

    def require_fit(self, layout: Layout) -> None:
        """Raise `Unsupported` if the connector cannot serve an engine with this layout."""

    def hits_in(self, answer: Document) -> HitsBySource | None:
        """Return the local and external hits that a response reports, or None if it reports none."""
        return None

    def metrics(self) -> Metrics:
        return Metrics(())

    @contextmanager
    def sequential_request(self) -> Iterator[None]:
        """Wrap one sequential request. On exit, the connector has finished all its stores and evictions."""
        yield

    def empty(self) -> None:
        """Clear the connector's cache, as far as needed to keep earlier passes from changing later hits."""

    def locked_chunks(self) -> int:
        """Return how many chunks stay locked after transient locks have had time to clear. Needs `client`."""
        raise NotImplementedError

    def lookups(self, pass_name: str) -> Trace:
        """Return the lookups that the connector logged during one pass, as a trace. Needs `lookup_logs`.

        The log is read in the same way as a log that a user supplies.
        """
        raise NotImplementedError


def with_connector_tier(layout: Layout, connector: Connector | None) -> Layout:
    """Return the layout with the connector's cache as its only tier, or with no tier without a connector."""
    return msgspec.structs.replace(layout, tiers=(connector.layout(layout.block_size),) if connector else ())
