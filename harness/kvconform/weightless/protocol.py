"""The messages between kvconform and an engine's process. docs/reference/protocol.md gives their order.

Both sides import this module, so it depends only on msgspec, which vLLM also needs. Each message is validated
when it is read. Run records and layout files store KvCacheGroup, Speculation, Hook, StepTimes and
RouterSettings as they are.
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
Routing = Literal[
    "round_robin",
    "least_loaded",
    "session",
    "prefix",
    "random",
    "cache_aware",
    "prefixaware",
    "llm_d",
    "llm_d_precise",
    "dynamo",
]
FOLLOWS_KV_EVENTS: tuple[Routing, ...] = ("llm_d_precise", "dynamo")
FaultKind = Literal["slow_copies", "failed_loads", "aborts", "resets"]
FailurePlace = Literal["engine", "usage", "server", "logged"]
"""Where an error arose.

"engine" is the engine core, "usage" is the command line parser, "server" is an error that ended the API
server, and "logged" is one that the API server logged while it kept running.
"""

WORKER_CONFIG_VARIABLE = "KVCONFORM_WORKER_CONFIG"
# These files are in a job's folder.
ANSWER_FILE = "answer.json"
FAILURES_FILE = "failures.jsonl"
GEOMETRY_FILE = "geometry.json"
REPORT_FILE = "report.json"
REPLY_FILE = "reply.json"
PROMPT_FILE = "prompt.json"
# These files are in the folder of one simulated run.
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
    return msgspec.json.encode(message, enc_hook=_to_builtin)


def _to_builtin(value: object) -> object:
    """Convert a subclass of str, int or float, such as vLLM and NumPy use, to the builtin type."""
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise NotImplementedError(f"a protocol message cannot hold a value of type {type(value).__name__}")


def write(path: Path, message: object) -> None:
    """Write a message atomically, so that it is never read half-written, even if ranks write at once."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(encode(message))
    partial.replace(path)


def read(path: Path, kind: type[T]) -> T:
    return msgspec.json.decode(path.read_bytes(), type=kind)


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of every protocol message, and of each part of one."""


# Messages from kvconform that start an engine


class Serve(Message, frozen=True, tag=True):
    """The task of running `vllm serve`."""

    has_ranks: bool


class DecodePoolJob(Message, frozen=True):
    """How the replicas of a decode pool are started, if its flags are not those of the prefill pool."""

    replicas: Count
    ranks: Count
    arguments: list[str]
    environment: dict[str, str]


class Simulate(Message, frozen=True, tag=True):
    """The task of starting engine cores, and then answering each RunRequest with a RunResult."""

    replicas: Count
    ranks: Count
    timeout_s: float
    has_threads: bool
    """Whether the KV connector has threads. Threads do not survive a fork, so each run starts new cores."""
    lmcache_server: list[str] | None
    """The arguments of each LMCache server."""
    has_outer_tier: bool = False
    """Whether there is a tier outside the engines' processes: LMCache's server, or a filesystem."""
    shares_tier: bool = False
    """Whether all replicas use one such tier. Otherwise each has its own, which its ranks share."""
    decode_pool: DecodePoolJob | None = None


class AskUtilization(Message, frozen=True, tag=True):
    """The task of finding the --gpu-memory-utilization that the release would use on a GPU."""

    extensible_cache: bool | None


class AskTensors(Message, frozen=True, tag=True):
    """The task of listing the model's parameters."""


Question = AskUtilization | AskTensors
Task = Serve | Simulate | Question


class Job(Message, frozen=True, kw_only=True):
    """A request to fork one engine process."""

    task: Task
    arguments: list[str]
    """The model's folder, and then the flags of `vllm serve`."""
    environment: dict[str, str]
    log: str
    """The file for the process's output. The folder of this file is the job's folder."""
    grace_s: float = 0
    """How long the process may take to exit after SIGTERM, before it is killed."""
    is_multimodal: bool = False
    takes_images: bool = False
    abbreviations: tuple[str, ...] = ()
    """Abbreviated flags. Each must still match only one flag in this release."""
    unverified_arguments: list[str] = []
    """Arguments whose value could name code. Each is kept only if the release's flag has fixed choices."""


class WorkerConfig(Message, frozen=True):
    """The model and the GPU that a weightless worker imitates."""

    output_token: int = 0
    kv_tokens: int = 2**20
    token_bytes: int = 1
    """The size of one token's KV on one GPU."""
    folder: str = ""
    """The job's folder, where the worker writes its report and finds replies to play back."""
    may_use_placeholder: bool = True
    """Whether a placeholder model of two small layers may replace a model that cannot be built."""
    device_name: str = "weightless"
    memory_gib: float = 0
    compute_capability: int | None = None
    attention_backend: str = "TRITON_ATTN"


# Messages from the engine while it starts


class Answer(Message, frozen=True):
    """A release's answer to a `Question`, or the error that prevented an answer."""

    utilization: float | None = None
    tensors: list["ModelTensor"] = []
    problem: str | None = None


class ModelTensor(Message, frozen=True):
    """One parameter of a model that was built in 16 bits."""

    name: str
    shape: tuple[int, ...]
    needs_quantizing: bool


class FailureNote(Message, frozen=True):
    """An error that may have ended the engine, and whether kvconform or the release is at fault."""

    where: FailurePlace
    is_kvconform_fault: bool
    reason: str


class Hook(Message, frozen=True, omit_defaults=True):
    """A place where a weightless server patches or overrides a part of the engine."""

    name: str
    changes_hits: bool = False
    """Whether the hits may differ from a GPU server's if the hook does not apply."""
    problem: str | None = None
    """Why the hook did not apply, or None if it applied."""

    @property
    def id(self) -> str:
        """The name of this hook for `--accept`."""
        return "hook:" + re.sub(r"[^\w.]+", "-", self.name)


class KvCacheGroup(Message, frozen=True, omit_defaults=True):
    """Layers that keep their KV in the same way, and so share their blocks."""

    kind: str
    block_size: Count
    layers: Count | None = None
    bytes_per_block: Amount | None = None
    """The size of one block across all layers of the group, on one GPU."""
    window: Count | None = None
    """The length in tokens of the sliding window, or of a chunk of chunked attention."""
    spare_blocks: Amount = 0
    """The extra Mamba states that a request holds, one for each speculative token."""
    saves_in_step: bool = False
    """Whether Mamba can save its state at the last block boundary within a prefill step."""
    saves_every_state: bool = False
    """Whether Mamba saves its state at every block boundary, which is the cache mode `all`."""


class Speculation(Message, frozen=True):
    """The settings of speculative decoding that affect the KV cache."""

    method: str
    drafts: Count
    """The number of speculative tokens per step."""
    accepted: Amount
    """How many of a step's speculative tokens the worker accepts."""
    has_draft_layers: bool
    """Whether there are draft layers (EAGLE, MTP), whose KV at a position also depends on the next token."""
    hashed_ahead: Amount = 0
    """How many tokens after a block go into its hash."""


class WorkerReport(Message, frozen=True):
    """The configuration that the engine resolved its flags to, as its worker sees it."""

    groups: tuple[KvCacheGroup, ...]
    speculation: Speculation | None
    settings: dict[str, str | int | float | bool | None]
    choices: frozenset[str]
    """The string values that vLLM's cache and scheduler settings allow."""
    hooks: tuple[Hook, ...]
    build_error: str | None
    """Why the model could not be built, if the placeholder model replaces it."""
    unsupported_by_shadow_kv: str | None
    """A feature of this deployment that the shadow KV does not support, if there is one."""
    connector_package: str | None
    tier_capacity: tuple[int, int] | None
    """The tokens per chunk and the number of chunks of the engine's largest cache tier."""


class CacheGeometry(Message, frozen=True):
    """The sizes of a simulated engine's cache, which a server would state in its metrics."""

    block_size: Count
    num_blocks: Count
    prefix_caching: bool
    max_model_len: Count


# Messages of one simulated run


class AttentionTimes(Message, frozen=True):
    """The step time that grows with the context, for the attention layers that share one window size."""

    window: int | None
    decode_ms: float
    """The time per context token that a decoding request attends to."""
    prefill_ms: float
    """The time per pair of a prefilled token and a token that it attends to."""


class ExpertTimes(Message, frozen=True):
    """The step time of the expert layers of a mixture-of-experts model."""

    read_ms: float
    """The time to read the weights of all experts. A step reads only the experts that its tokens choose."""
    share: float
    """The fraction of the experts that one token chooses."""
    decode_ms: float
    """The time per decoding request, counted over all data-parallel ranks."""
    prefill_ms: float
    """The time per prefilled token, counted over all data-parallel ranks."""


class StepTimes(Message, frozen=True):
    """The terms that add up to the modelled time of a step, and the rates at which KV is copied."""

    step_ms: float
    decode_ms: float
    """The time per decoding request."""
    prefill_ms: float
    """The time per prefilled or speculative token."""
    attention: tuple[AttentionTimes, ...] = ()
    experts: ExpertTimes | None = None
    tier_gb_s: float = 25
    """The copy rate per GPU to or from a CPU tier."""
    disk_gb_s: float = 3
    """The copy rate per GPU from a disk."""
    peer_gb_s: float = 40
    """The copy rate per GPU from the prefill pool."""


class PoolModel(Message, frozen=True):
    """The modelled times and sizes of the engines in one pool of replicas."""

    speed: StepTimes
    capacity: Amount
    """The number of tokens that one engine's cache holds."""
    lockstep_cores: Count = 1
    """The number of data-parallel ranks that share their experts, which may belong to several replicas."""
    stages: Count = 1
    gpu_share: float = 1
    """The GPUs of one engine, as a multiple of those of an engine that prefills."""


class RouterSettings(Message, frozen=True, omit_defaults=True):
    """The settings in `load.router`. Each has the default of the router that it belongs to."""

    prefix_weight: float = 3
    queue_weight: float = 2
    kv_cache_weight: float = 2
    cache_threshold: float = 0.3
    balance_abs_threshold: float = 64
    balance_rel_threshold: float = 1.5
    kv_events: bool = True
    """Whether the engines publish KV events for a router that follows them."""


class RunRequest(Message, frozen=True, kw_only=True):
    """A request to send a plan's traffic once, to cold caches. Its fields mirror the case key `load`."""

    seed: Amount
    users: Count | None
    speedup: float
    think_s: float | None
    max_requests: Count | None
    warmup: Amount
    replicas: Count
    """The number of replicas that decode. Any further replicas form the prefill pool."""
    faults: tuple[FaultKind, ...]
    routing: Routing
    rank_routing: Routing | None
    """How a data-parallel rank is chosen. None leaves the choice to vLLM's load balancer."""
    api_servers: Count
    pool: PoolModel
    follows_kv: bool
    """Whether the shadow KV is checked during the run."""
    block_size: Count
    decode_pool: PoolModel | None = None
    """The pool that decodes, if it differs from `pool`."""
    router: RouterSettings = RouterSettings()
    draft_acceptance: float | None = None
    watches_lookups: bool = False
    """Whether each request's result says what had been computed and kept of its prefix."""
    skips_steps: bool = False
    """Whether the steps in which requests only decode are skipped where that changes no result."""
    shrinks_cache: bool = False
    """Whether the first engine gets a cache that is too small for the plan's requests."""
    reports_cache: bool = False
    """Whether the result has `cache_digests`."""
    finishes_copies: bool = False
    """Whether the idle engines take a few steps before each request, in which their copies end."""
    empties_gpu_before: frozenset[int] = frozenset()
    """The requests before which the GPU's cache is reset, but no tier. This needs `finishes_copies`."""


class RequestResult(Struct, kw_only=True, forbid_unknown_fields=True):
    """The outcome of one request on one engine, filled in as the request runs.

    For a server, it is built from the replies and the log. None means that a value was not measured.
    """

    index: int
    """The request's position in the traffic."""
    engine: int | None
    """The engine's index in the list of `EngineTotals`. None if a server's load balancer chose the rank."""
    sent_s: float
    start_s: float | None = None
    """When the scheduler first ran the request."""
    first_token_s: float | None = None
    end_s: float | None = None
    requested_tokens: int = 0
    output_tokens: int = 0
    cut_short_by: Literal["abort", "error"] | None = None

    starts: int = 0
    """How many times the request was seen to start. It starts again after each preemption."""
    prompt_tokens: int = 0
    """The length of the prompt at the request's first start."""
    hit: int = 0
    """The prompt tokens that did not have to be computed at the request's first start."""
    recomputed_tokens: int = 0
    """The tokens computed again after preemptions. Negative if a restart hit more than it had computed."""
    futile_preemptions: int = 0
    """How many times the request was preempted without any of its blocks becoming free."""
    excess_hit_tokens: int | None = None
    """The most tokens by which a hit, at any start, exceeded what the engine had computed of that prefix."""

    computed_here: int | None = None
    """The longest prefix of the prompt that this engine had computed when it looked the request up."""
    computed_anywhere: int | None = None
    """The longest prefix that any engine had computed by then."""
    hit_without_evictions: int | None = None
    """With sliding windows or Mamba, the hit that vLLM's lookup finds among all that was ever cached."""

    reported_prompt_tokens: int | None = None
    """The `prompt_tokens` in the request's usage."""
    reported_hit: int | None = None
    """The `cached_tokens` in the request's usage."""
    external_hit: int | None = None
    """The part of `reported_hit` that came through a KV connector. The rest is the local hit."""
    found_in_tier: int | None = None
    """The tokens that the KV connector's lookup found, whether or not the GPU's cache also had them."""

    kv_checked_tokens: int | None = None
    """The number of reused tokens that the shadow KV checked."""
    wrong_kv: int | None = None
    """The number of tokens for which the request read missing KV, or the KV of another prefix."""


class EngineTotals(Message, frozen=True, kw_only=True):
    """The counters and cache usage of one engine over a run. None means that a value was not measured."""

    counters: dict[str, int] = {}
    """How much each counter grew, by its key in clients/metrics.py. Counters the engine lacks are absent."""
    negative_counter: str | None = None
    """A description of a counter that went down."""
    idle_cache_usage: float | None = None
    """The largest fraction of the cache that was in use while the engine had no request."""
    locks: int | None = None
    """The number of chunks in the engine's cache tiers that cannot be evicted after every request ended."""
    may_evict_from_s: float | None = None
    """The earliest time at which the cache may have been full, or None if it can never have been full."""
    why_kv_is_unchecked: str | None = None
    are_preemptions_watched: bool = False
    longest_copy_s: float | None = None
    """The longest time from the start of a copy of KV to the report of its end."""
    failed_fetches: int = 0
    """The number of fetches that fault injection made fail."""
    computed_tokens: int = 0
    blocks_used: int = 0
    """The number of distinct cache blocks that the engine allocated to requests."""
    disk_tokens: int = 0


class RunResult(Message, frozen=True):
    """The outcome of one simulated run. All times are on the virtual clock."""

    requests: list[RequestResult] = []
    """The results of the requests, in the order in which they were sent."""
    prefill_requests: list[RequestResult] = []
    """The results of the same requests in the prefill pool, with prefill/decode disaggregation."""
    engines: list[EngineTotals] = []
    busy_s: float = 0
    """The time of the steps after the warm-up, summed over the engines."""
    work_s: float = 0
    """The part of the steps' time after the warm-up that depends on their tokens."""
    samples: list[tuple[float, float, int, int]] = []
    """Samples of (time, fraction of the cache in use, running requests, waiting requests)."""
    skipped_steps: int = 0
    cache_digests: list[str] = []
    """For each engine, a hash of its cached blocks in their order of eviction, at the end of the run."""
    stall: str | None = None
    has_crashed: bool = False
