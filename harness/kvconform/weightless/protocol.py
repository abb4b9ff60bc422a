"""Every message between kvconform and an engine's process. docs/reference/protocol.md describes their order.

Both sides import this module, so it depends only on msgspec, which vLLM also needs. Each message is
validated when it is read. Run records and layout files store Group, Speculation, Hook and Speed as they are.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0, le=2**53)]
Routing = Literal["round_robin", "least_loaded", "session", "prefix"]
Hostile = Literal["slow_copies", "failed_loads", "aborts", "resets"]
FailurePlace = Literal["engine", "usage", "server", "logged"]
"""In the engine's core, on the command line, as the server's end, or in its log while it went on."""

WORKER_CONFIG_VARIABLE = "KVCONFORM_WORKER_CONFIG"
# These files lie in a job's folder.
ANSWER_FILE = "answer.json"
FAILURES_FILE = "failures.jsonl"
GEOMETRY_FILE = "geometry.json"
REPORT_FILE = "report.json"
REPLY_FILE = "reply.json"
PROMPT_FILE = "prompt.json"
# These lie in the folder of one simulated run.
PLAN_FILE = "plan.npz"
RUN_REQUEST_FILE = "request.json"
PROGRESS_FILE = "progress.json"
STACK_FILE = "stack.txt"
WITHDRAWN_FILE = "withdrawn"
RUN_RESULT_FILE = "result.json"
STATUS_FILE = "status.json"


def run_folder(job_folder: Path, number: int) -> Path:
    return job_folder / f"run-{number}"


def encode(message: object) -> bytes:
    return msgspec.json.encode(message, enc_hook=_as_a_builtin)


def _as_a_builtin(value: object) -> object:
    """Convert a subclass of a builtin type, as which vLLM and NumPy hold some of their values."""
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise NotImplementedError(f"a message cannot hold a {type(value).__name__}")


def write(path: Path, message: object) -> None:
    """Write a message so that a reader finds all of it or nothing, even if several ranks write at once."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(encode(message))
    partial.replace(path)


def read(path: Path, kind: type[T]) -> T:
    return msgspec.json.decode(path.read_bytes(), type=kind)


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    """A message, or a part of one."""


# From kvconform, to start an engine


class Serve(Message, frozen=True, tag=True):
    """The task of running `vllm serve`."""

    has_ranks: bool


class Simulate(Message, frozen=True, tag=True):
    """The task of starting engine cores, and then answering each RunRequest with a RunResult."""

    replicas: Count
    ranks: Count
    timeout_s: float
    has_threads: bool
    """A tier's threads would not survive a fork, so each run must start its own cores."""
    lmcache_server: list[str] | None
    """The arguments of the LMCache server that each replica gets."""


class AskUtilization(Message, frozen=True, tag=True):
    """The task of answering which --gpu-memory-utilization the release resolves to on a GPU."""

    extensible_cache: bool | None


class AskTensors(Message, frozen=True, tag=True):
    """The task of answering which parameters the model has."""


Question = AskUtilization | AskTensors
Task = Serve | Simulate | Question


class Job(Message, frozen=True, kw_only=True):
    """The request to fork one engine process."""

    task: Task
    arguments: list[str]
    """The model's folder, and then the flags of `vllm serve`."""
    environment: dict[str, str]
    log: str
    """The file for its output. That file's folder is the job's folder."""
    grace_s: float = 0
    """How long the process may take to end by itself."""
    is_multimodal: bool = False
    takes_images: bool = False
    abbreviations: tuple[str, ...] = ()
    """Shortened flags. Each must still be short for just one flag in this release."""
    unvouched: list[str] = []
    """Arguments to keep only if the release's parser lists choices for them."""


class WorkerConfig(Message, frozen=True):
    """The model and the GPU that a weightless worker stands for."""

    output_token: int = 0
    kv_tokens: int = 2**20
    token_bytes: int = 1
    """The size of one token's KV on one GPU."""
    folder: str = ""
    """The job's folder, where the worker writes its report and finds replies to play back."""
    may_stand_in: bool = True
    """Whether two small layers may take the place of a model that cannot be built."""
    device_name: str = "weightless"
    memory_gib: float = 0
    compute_capability: int | None = None
    attention_backend: str = "TRITON_ATTN"


# From the engine, as it starts


class Answer(Message, frozen=True):
    """A release's answer to a Question, or why it has none."""

    utilization: float | None = None
    tensors: list["ModelTensor"] = []
    problem: str | None = None


class ModelTensor(Message, frozen=True):
    """One parameter of a model that was built in 16 bits."""

    name: str
    shape: tuple[int, ...]
    needs_quantizing: bool


class FailureNote(Message, frozen=True):
    """An error that may have ended the engine, and whose code raised it."""

    where: FailurePlace
    is_ours: bool
    reason: str


class Hook(Message, frozen=True, omit_defaults=True):
    """A place at which a weightless server reaches into the engine."""

    name: str
    changes_hits: bool = False
    """Without it, the hits may not be those of a GPU server."""
    problem: str | None = None
    """None if it applied."""

    @property
    def id(self) -> str:
        """What `--accept` takes."""
        return "hook:" + re.sub(r"[^\w.]+", "-", self.name)


class KvCacheGroup(Message, frozen=True, omit_defaults=True):
    """Layers that keep their KV in the same way, and so share their blocks."""

    kind: str
    block_size: Count
    layers: Count | None = None
    bytes_per_block: Amount | None = None
    """Of all its layers, on one GPU."""
    window: Count | None = None
    """The tokens of a sliding window, or of a chunk of chunked attention."""
    spare_blocks: Amount = 0
    """Mamba holds one more state for each draft token."""
    saves_in_step: bool = False
    """Mamba can save the state at the last block boundary within a prefill step."""
    saves_every_state: bool = False
    """Mamba's mode `all`."""


class Speculation(Message, frozen=True):
    method: str
    drafts: Count
    accepted: Amount
    """How many of a step's drafts the worker accepts."""
    has_draft_layers: bool
    """As EAGLE and MTP have. Their KV at a position depends on the next token too."""
    hashed_ahead: Amount = 0
    """How many tokens after a block go into its hash."""


class WorkerReport(Message, frozen=True):
    """What the engine made of its flags, as its worker sees it."""

    groups: tuple[KvCacheGroup, ...]
    speculation: Speculation | None
    settings: dict[str, str | int | float | bool | None]
    choices: frozenset[str]
    """The words that vLLM's settings can take."""
    hooks: tuple[Hook, ...]
    build_error: str | None
    """Why two small layers stand in for the model."""
    unfollowed: str | None
    """What the worker has that the shadow KV does not follow."""
    connector_package: str | None
    tier_capacity: tuple[int, int] | None
    """The tokens of a chunk, and the number of chunks, of the largest tier in the engine."""


class CacheGeometry(Message, frozen=True):
    """The sizes of a simulated engine's cache, which a server would state in its metrics."""

    block_size: Count
    num_blocks: Count
    prefix_caching: bool
    max_model_len: Count


# One simulated run


class AttentionTimes(Message, frozen=True):
    """The time that grows with the context, in the layers that have one window."""

    window: int | None
    decode_ms: float
    """For each token that a decoding request looks back on."""
    prefill_ms: float
    """For each pair of a prefilled token and one that it looks back on."""


class ExpertTimes(Message, frozen=True):
    read_ms: float
    """To read them all. A step reads those that any of its tokens chooses."""
    share: float
    """Of them, for one token."""
    decode_ms: float
    prefill_ms: float
    """These two count the tokens of all data-parallel ranks."""


class StepTimes(Message, frozen=True):
    """A step's modelled time is the sum of these terms."""

    step_ms: float
    decode_ms: float
    """For each decoding request."""
    prefill_ms: float
    """For each prefilled token, and each draft."""
    attention: tuple[AttentionTimes, ...] = ()
    experts: ExpertTimes | None = None
    tier_gb_s: float = 25
    disk_gb_s: float = 3
    peer_gb_s: float = 40
    """For each GPU: to or from a CPU tier, from a disk, and from the prefill pool."""


class RunRequest(Message, frozen=True, kw_only=True):
    """The request to send a plan's traffic once, to cold caches. Its fields follow the case key `load`."""

    seed: Amount
    users: Count | None
    speedup: float
    think_s: float | None
    max_requests: Count | None
    warmup: Amount
    replicas: Count
    """How many replicas decode. Any further ones form the prefill pool."""
    faults: tuple[Hostile, ...]
    routing: Routing
    rank_routing: Routing | None
    """None leaves the choice of a data-parallel rank to vLLM's balancer."""
    api_servers: Count
    speed: StepTimes
    follows_kv: bool
    capacity: Amount
    """The tokens that one engine's cache holds."""
    block_size: Count


class RequestResult(Struct, kw_only=True, forbid_unknown_fields=True):
    """What became of one request on one engine. It is filled in as the request runs.

    A server's results are made from its replies and its log. None means that a value was not measured.
    """

    index: int
    """Its place in the traffic."""
    engine: int | None
    """Its place among the totals. None where a server's balancer chose the rank."""
    sent_s: float
    start_s: float | None = None
    """When the scheduler first ran it."""
    first_token_s: float | None = None
    end_s: float | None = None
    asked_tokens: int = 0
    output_tokens: int = 0
    cut_short_by: Literal["abort", "error"] | None = None

    starts: int = 0
    """How often it was seen to start. It starts again after each preemption."""
    prompt_tokens: int = 0
    hit: int = 0
    """At its first start: the tokens of its prompt, and those that were not computed for it."""
    recomputed_tokens: int = 0
    """Computed again after preemptions. It is negative if a restart hit more than had been computed."""
    overreach: int | None = None
    """How far a hit, at any start, went past all that its engine had computed of that prefix."""

    reported_prompt_tokens: int | None = None
    reported_hit: int | None = None
    """The `prompt_tokens` and the `cached_tokens` of its usage."""
    external_hit: int | None = None
    """The part of `reported_hit` that came through a KV connector. The rest is its local hit."""
    found_in_tier: int | None = None
    """What the lookup in the tier found, whether or not the GPU's cache had it too."""

    kv_checked_tokens: int | None = None
    wrong_kv: int | None = None
    """How many reused tokens the shadow KV checked, and for how many it read missing or foreign KV."""


class EngineTotals(Message, frozen=True, kw_only=True):
    """What one engine counted and held during a run. None means that a value was not measured."""

    counters: dict[str, int] = {}
    """How much each counter grew, by its key in clients/metrics.py. One that the engine lacks is absent."""
    negative_counter: str | None = None
    """A description of a counter that went down."""
    held_when_idle: float | None = None
    """The largest share of its cache that was in use while it had no request."""
    locks: int | None = None
    """The chunks of its tier that cannot be evicted once every request has ended."""
    may_evict_from_s: float | None = None
    """Before this time its cache cannot have been full. None if it cannot have been full at any time."""
    why_kv_is_unchecked: str | None = None
    failed_fetches: int = 0
    """Those that fault injection made fail."""
    computed_tokens: int = 0
    blocks_used: int = 0
    """How many different blocks of its cache it gave to requests."""
    disk_tokens: int = 0


class RunResult(Message, frozen=True):
    """What happened in one simulated run. Times are on the virtual clock."""

    requests: list[RequestResult] = []
    """In the order of sending."""
    prefill_requests: list[RequestResult] = []
    """With prefill/decode disaggregation: the same requests, in the prefill pool."""
    engines: list[EngineTotals] = []
    busy_s: float = 0
    work_s: float = 0
    """The steps' time, and the part of it that depends on their tokens. Both exclude the warm-up."""
    samples: list[tuple[float, float, int, int]] = []
    """The time, the share of the cache in use, and the running and the waiting requests."""
    stall: str | None = None
    has_crashed: bool = False
