"""The keys of a case file as types. schemas/case.schema.json has their rules, and is applied first."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from kvconform.support.documents import Document
from kvconform.traces.readers.options import ReadOptions

DEFAULT_RATE_WINDOW_S = 600
TOOLS_GENERATOR = "tools"


class WindowKey(Struct, frozen=True):
    start_s: float | None = None
    end_s: float | None = None
    sessions: int | None = None
    seed: int = 0
    skip: int = 0
    requests: int | None = None


class LatencyKey(Struct, frozen=True):
    speedup: int | float = 1
    budgets: dict[str, dict[str, int | float]] = {}
    """Milliseconds, by metric and then by percentile."""


class SchedulerLogKey(Struct, frozen=True):
    file: str
    vllm: str


class Expectations(Struct, frozen=True):
    requests: int | None = None
    dropped: int | None = None
    prompt_tokens: int | None = None
    ideal_hit_tokens: int | None = None
    min_hit_rate: float | None = None
    final_removals: bool = False

    @property
    def figures(self) -> dict[str, int]:
        """Those that need no engine."""
        names = ("requests", "dropped", "prompt_tokens", "ideal_hit_tokens")
        stated = {name: getattr(self, name) for name in names}
        return {name: value for name, value in stated.items() if value is not None}


@dataclass(frozen=True)
class FileSource(ReadOptions):
    """A trace on this machine, or a public one."""

    file: str | tuple[str, ...] = ()
    url: str | None = None
    sha256: str | None = None


class BasePairSource(Struct, frozen=True):
    base_public: str
    base_private: str


class InlineRequest(Struct, frozen=True):
    input_length: int
    output_length: int
    hash_ids: list[int]
    timestamp: int | float = 0
    session_id: int | None = None


class InlineSource(Struct, frozen=True):
    block_size: int
    requests: list[InlineRequest]


class GeneratedSource(Struct, frozen=True):
    generator: str
    parameters: dict[str, int]


Source = FileSource | BasePairSource | InlineSource | GeneratedSource


class FixedKeys(Struct, frozen=True):
    input_tokens: int
    output_tokens: int
    requests: int
    per_gpu_rate: float


class TraceKeys(Struct, frozen=True):
    """What is done to the source, in this order."""

    synthesize: Document | None = None
    window: WindowKey = WindowKey()
    output_tokens: int | None = None
    over_length: Literal["error", "drop"] = "error"
    rate_window_s: int | float = DEFAULT_RATE_WINDOW_S
