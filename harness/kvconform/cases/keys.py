"""Types for the keys of a case file. The file is first validated against schemas/case.schema.json."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from kvconform.support.documents import Document
from kvconform.traces.readers.options import ReadOptions

DEFAULT_RATE_WINDOW_S = 600
TOOLS_GENERATOR = "tools"


class WindowKey(Struct, frozen=True):
    """The `window` key, which selects part of a trace by time, then by session, then by position."""

    start_s: float | None = None
    end_s: float | None = None
    sessions: int | None = None
    seed: int = 0
    skip: int = 0
    requests: int | None = None


class LatencyKey(Struct, frozen=True):
    """The `latency` key, which replays the requests at their arrival times and sets latency budgets."""

    speedup: int | float = 1
    budgets: dict[str, dict[str, int | float]] = {}
    """The limits in milliseconds, by metric and then by percentile."""


class SchedulerLogKey(Struct, frozen=True):
    """The `scheduler_log` key: a recorded scheduler log, and the vLLM release that wrote it."""

    file: str
    vllm: str


class Expectations(Struct, frozen=True):
    """The `expect` key, with the numbers and rules that must hold for a case."""

    requests: int | None = None
    dropped: int | None = None
    prompt_tokens: int | None = None
    ideal_hit_tokens: int | None = None
    min_hit_rate: float | None = None
    final_removals: bool = False

    @property
    def dataset_totals(self) -> dict[str, int]:
        """Return the expected totals that the case states and that can be checked without an engine."""
        names = ("requests", "dropped", "prompt_tokens", "ideal_hit_tokens")
        stated = {name: getattr(self, name) for name in names}
        return {name: value for name, value in stated.items() if value is not None}


@dataclass(frozen=True)
class FileSource(ReadOptions):
    """A `source` that is a local trace or log, or a public trace at a URL."""

    file: str | tuple[str, ...] = ()
    url: str | None = None
    sha256: str | None = None


class BasePairSource(Struct, frozen=True):
    """A `source` that is a base pair: a public CSV file of requests, and a private JSONL file of prompts."""

    base_public: str
    base_private: str


class InlineRequest(Struct, frozen=True):
    """One request of an inline `source`, in the format of a Mooncake trace row."""

    input_length: int
    output_length: int
    hash_ids: list[int]
    timestamp: int | float = 0
    session_id: int | None = None
    kv_transfer_params: dict[str, object] = {}


class InlineSource(Struct, frozen=True):
    """A `source` whose requests are written in the case file itself."""

    block_size: int
    requests: list[InlineRequest]


class GeneratedSource(Struct, frozen=True):
    """A `source` whose requests come from one of the built-in generators."""

    generator: str
    parameters: dict[str, int]


Source = FileSource | BasePairSource | InlineSource | GeneratedSource


class FixedKeys(Struct, frozen=True):
    """The keys of a fixed case, whose prompts have one length and share nothing."""

    input_tokens: int
    output_tokens: int
    requests: int
    per_gpu_rate: float


class TraceKeys(Struct, frozen=True):
    """The keys that turn a trace case's source into its requests."""

    synthesize: Document | None = None
    window: WindowKey = WindowKey()
    output_tokens: int | None = None
    over_length: Literal["error", "drop"] = "error"
    rate_window_s: int | float = DEFAULT_RATE_WINDOW_S
