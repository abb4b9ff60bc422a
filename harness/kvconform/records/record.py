"""The run record. It holds no prompt, path or secret. schemas/run-record.schema.json is made from it."""

from collections import defaultdict
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from kvconform.estimates.production import HitAgreement, PromptAgreement
from kvconform.layout import Layout, tier_name
from kvconform.records.latency import LatencyMetrics
from kvconform.records.load import LoadRecord, UserLoad
from kvconform.records.rendering import Rendering
from kvconform.support.documents import Amount, Count, Scalar, StoredStruct
from kvconform.weightless.protocol import Hook

SCHEMA: Literal["kvconform-run-v4"] = "kvconform-run-v4"
Schema = Literal["kvconform-run-v2", "kvconform-run-v3", "kvconform-run-v4"]
"""Versions 3 and 4 only added fields that have defaults."""
Blame = Literal["kvconform", "release", "supposed rules", "no estimate"]
Cause = Literal["not_selected", "left_out", "unsupported", "release", "kvconform", "error"]
NOT_SELECTED = "none of the checks that measure its hits was selected"
Outcome = Literal["passed", "skipped", "xfailed", "error", "failed"]
Verdict = Literal["PASSED", "FAILED", "INCONCLUSIVE", "INCOMPLETE"]
Sha256 = Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")]


class Versions(StoredStruct, frozen=True):
    kvconform: str
    python: str
    transformers: str
    tokenizers: str
    vllm: str | None
    lmcache: str | None


class ModelRecord(StoredStruct, frozen=True, omit_defaults=True):
    """A behaviour is null where it could not be observed."""

    fingerprint: Sha256 | None = None
    origin: str | None = None
    behaviours: dict[str, str | int | None] = {}


class DatasetRecord(StoredStruct, frozen=True):
    requests: Count
    dropped: Amount
    prompt_tokens: Count
    sha256: Sha256


class CacheSizes(StoredStruct, frozen=True):
    """The layout's main figures, which records of every version have."""

    block_size: Count
    num_blocks: Count
    prefix_caching: bool
    max_model_len: Count
    num_chunks: Count | None
    chunk_size: Count | None


class DeploymentRecord(StoredStruct, frozen=True):
    """What a case ran on: the flags that reached the server, and what the engine resolved them to."""

    flags: list[str]
    notes: list[str]
    settings: dict[str, Scalar]
    rules: str
    """The vLLM release whose rules the estimate assumed."""
    hooks: list[Hook] = []
    env: dict[str, str] = {}
    uncovered: list[str] = []
    """Parts of the team's deployment that were not run."""
    stated: dict[str, str] | None = None
    """A short hash of each setting of the deployment file. None before version 4, or on a running server."""
    overridden: list[str] = []
    """The settings whose value in that file has no effect on this case."""


class Hits(StoredStruct, frozen=True):
    """Tokens, by request. `expected` is null where there are no rules to estimate by."""

    expected: list[Amount] | None
    observed: list[Amount]

    def __post_init__(self) -> None:
        if self.expected is not None and len(self.expected) != len(self.observed):
            raise ValueError("expected and observed are not equally long")

    @property
    def differing(self) -> list[int]:
        pairs = enumerate(zip(self.expected or self.observed, self.observed, strict=True))
        return [index for index, (expected, observed) in pairs if expected != observed]


class Unmeasured(StoredStruct, frozen=True):
    """Why a case has no hits.

    The causes are: -k or -m left its checks out; the run named no engine that can run them; the server or
    this machine cannot support them; the release refused the case or died on it; kvconform does not fit
    the release; and any other error.
    """

    cause: Cause
    message: str

    @property
    def is_gap(self) -> bool:
        """Whether the run meant to measure the case. Otherwise the case is only not covered."""
        return self.cause in ("release", "kvconform", "error")


class CaseRecord(StoredStruct, frozen=True, omit_defaults=True):
    model: str
    dataset: DatasetRecord | None = None
    deployment: DeploymentRecord | None = None
    layout: Layout | None = None
    geometry: CacheSizes | None = None
    ideal_hit_tokens: Amount | None = None
    hits: Hits | None = None
    local_hits: Hits | None = None
    external_hits: Hits | None = None
    rendering: Rendering | None = None
    latency: LatencyMetrics | None = None
    load: LoadRecord | None = None
    own: UserLoad | None = None
    logged_prompts: PromptAgreement | None = None
    logged_hits: HitAgreement | None = None
    is_hostile: bool = False
    """Its load is only checked, and has no figures."""
    is_advisory: bool = False
    """Its cost is reported, but does not block."""
    unmeasured: Unmeasured | None = None

    def with_seeds(self, count: int) -> "CaseRecord":
        """Return the record with only the first seeds of its load, if it has one."""
        return replace(self, load=self.load and replace(self.load, runs=self.load.runs[:count]))

    @property
    def hits_by_tier(self) -> dict[str, Hits]:
        """Those that were measured, by their tier's name. What a request reused in all has the name ""."""
        # Version 1 has no layouts, and had one kind of tier.
        second = tier_name(self.layout.tiers[0].kind if self.layout and self.layout.tiers else "lmcache")
        named = {"": self.hits, "vLLM's own cache": self.local_hits, second: self.external_hits}
        return {tier: hits for tier, hits in named.items() if hits and hits.observed}


class CheckRecord(StoredStruct, frozen=True, omit_defaults=True):
    check: str
    case: str
    """The id of a case, or the name of a model."""
    outcome: Outcome
    message: str
    live: bool
    compares_hits: bool
    blame: Blame | None = None
    """Where it is known why the check did not pass: a limit or a fault of ours, the engine's refusal or
    death, an estimate by the rules of an earlier release, or the lack of any."""

    @property
    def name(self) -> str:
        return f"{self.check}[{self.case}]"

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


class RunRecord(StoredStruct, frozen=True, kw_only=True):
    """A run of kvconform. `gaps` says what it could not measure, and how to mend that."""

    schema: Schema
    started_at: str
    verdict: Verdict
    complete: bool
    """False if the run was cut short."""
    versions: Versions
    target: Literal["none", "wheel", "python", "url"]
    engine_packages: dict[str, str]
    machine: str
    """Processor and core count, to tell whether latencies compare."""
    notes: list[str]
    gaps: list[str]
    models: dict[str, ModelRecord]
    cases: dict[str, CaseRecord]
    checks: list[CheckRecord]
    other_failures: list[str]
    """Tests in the same run that are no checks, such as a team's own."""
    built_in_cases: list[str] = []
    """Those of its cases that come with kvconform."""
    deselected: list[str] = []
    """The checks of its cases and models that options such as -k left out."""

    @property
    def engine_name(self) -> str:
        names = {"vLLM": self.versions.vllm, "LMCache": self.versions.lmcache}
        return " with ".join(f"{name} {version}" for name, version in names.items() if version) or "no engine"

    @property
    def case_ids(self) -> set[str]:
        return ({check.case for check in self.checks} - set(self.models)) | set(self.cases)

    @property
    def missing_hooks(self) -> dict[Hook, list[str]]:
        """Those that did not apply, each with its cases."""
        cases = defaultdict(list)
        for name, case in sorted(self.cases.items()):
            for hook in case.deployment.hooks if case.deployment else ():
                if hook.problem:
                    cases[hook].append(name)
        return cases

    def case(self, name: str) -> CaseRecord:
        return self.cases.get(name) or CaseRecord(model="")

    def has_hits(self, case: str) -> bool:
        return "" in self.case(case).hits_by_tier
