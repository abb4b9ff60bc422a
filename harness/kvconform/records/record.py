"""The run record, which stores what one run of kvconform measured.

A record holds no prompt, path or secret. schemas/run-record.schema.json is generated from these classes.
"""

from collections import defaultdict
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from kvconform.estimates.production import HitAgreement, PromptAgreement
from kvconform.layout import Layout, connector_name
from kvconform.records.latency import LatencyMetrics
from kvconform.records.load import LoadRecord, UserLoad
from kvconform.records.misses import Misses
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
    """The versions of the software in a run."""

    kvconform: str
    python: str
    transformers: str
    tokenizers: str
    vllm: str | None
    lmcache: str | None


class ModelRecord(StoredStruct, frozen=True, omit_defaults=True):
    """A model's tokenizer and the engine behaviours probed on the model.

    A behaviour is null if it could not be observed.
    """

    fingerprint: Sha256 | None = None
    origin: str | None = None
    behaviours: dict[str, str | int | None] = {}


class DatasetRecord(StoredStruct, frozen=True):
    """The size and the hash of a case's requests."""

    requests: Count
    dropped: Amount
    prompt_tokens: Count
    sha256: Sha256


class CacheSizes(StoredStruct, frozen=True):
    """The main sizes of a KV cache layout, which records of every version have."""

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
    """The parts of the user's deployment that kvconform did not run."""
    stated: dict[str, str] | None = None
    """A short hash of each setting in the deployment file.

    This is None in records before version 4, and for a running server.
    """
    overridden: list[str] = []
    """The settings whose value in the deployment file has no effect on this case."""


class Hits(StoredStruct, frozen=True):
    """The hit tokens of each request. `expected` is null if kvconform has no estimate."""

    expected: list[Amount] | None
    observed: list[Amount]

    def __post_init__(self) -> None:
        if self.expected is not None and len(self.expected) != len(self.observed):
            raise ValueError("expected and observed are not equally long")

    @property
    def differing(self) -> list[int]:
        """Return the indices of the requests whose hit differs from the estimate."""
        pairs = enumerate(zip(self.expected or self.observed, self.observed, strict=True))
        return [index for index, (expected, observed) in pairs if expected != observed]


class Unmeasured(StoredStruct, frozen=True):
    """The reason why a case has no measured hits.

    In the order of `Cause`: -k or -m deselected its checks; the run named no engine that can run them; the
    server or this machine cannot support them; the release refused the case or crashed on it; kvconform does
    not support the release; or any other error.
    """

    cause: Cause
    message: str

    @property
    def is_gap(self) -> bool:
        """Return whether the run tried to measure the case. Otherwise the case is merely not covered."""
        return self.cause in ("release", "kvconform", "error")


class CaseRecord(StoredStruct, frozen=True, omit_defaults=True):
    """Everything that a run measured on one case."""

    model: str
    dataset: DatasetRecord | None = None
    deployment: DeploymentRecord | None = None
    layout: Layout | None = None
    geometry: CacheSizes | None = None
    ideal_hit_tokens: Amount | None = None
    hits: Hits | None = None
    misses: Misses | None = None
    local_hits: Hits | None = None
    external_hits: Hits | None = None
    rendering: Rendering | None = None
    latency: LatencyMetrics | None = None
    load: LoadRecord | None = None
    own: UserLoad | None = None
    """A description of the load, if it uses the user's log or deployment file."""
    logged_prompts: PromptAgreement | None = None
    logged_hits: HitAgreement | None = None
    is_hostile: bool = False
    """True if the case's load has fault injection, so that it is checked but has no metrics."""
    is_advisory: bool = False
    """True if the case's cost is reported but does not block."""
    unmeasured: Unmeasured | None = None

    def with_seeds(self, count: int) -> "CaseRecord":
        """Return a copy that keeps only the first `count` seeds of the case's load, if it has one."""
        load = replace(self.load, runs=self.load.runs[:count]) if self.load else None
        return replace(self, load=load)

    @property
    def hits_by_tier(self) -> dict[str, Hits]:
        """Return the measured hits under the name of each cache tier, and the total hits under ""."""
        # Records of version 1 have no layouts, and LMCache was their only KV connector.
        external = connector_name(
            self.layout.tiers[0].kind if self.layout and self.layout.tiers else "lmcache"
        )
        named = {"": self.hits, "vLLM's own cache": self.local_hits, external: self.external_hits}
        return {tier: hits for tier, hits in named.items() if hits and hits.observed}


class CheckRecord(StoredStruct, frozen=True, omit_defaults=True):
    """The outcome of one check on one case or model."""

    check: str
    case: str
    """The id of a case, or the name of a model."""
    outcome: Outcome
    message: str
    live: bool
    compares_hits: bool
    blame: Blame | None = None
    """The reason why the check did not pass, if it is known.

    In the order of `Blame`: a limit or a bug of kvconform; the engine refused the case or crashed; the
    estimate assumed the rules of an earlier release; or there is no estimate.
    """
    failure_kinds: tuple[str, ...] = ()
    """The distinct ways in which a check of the boundary sweep failed."""

    @property
    def name(self) -> str:
        return f"{self.check}[{self.case}]"

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


class RunRecord(StoredStruct, frozen=True, kw_only=True):
    """The results of one run of kvconform. `gaps` says what it could not measure, and how to fix that."""

    schema: Schema
    started_at: str
    verdict: Verdict
    complete: bool
    """False if the run was cut short."""
    versions: Versions
    target: Literal["none", "wheel", "python", "url"]
    engine_packages: dict[str, str]
    machine: str
    """The processor and core count, which decide whether two runs' latencies can be compared."""
    notes: list[str]
    gaps: list[str]
    models: dict[str, ModelRecord]
    cases: dict[str, CaseRecord]
    checks: list[CheckRecord]
    other_failures: list[str]
    """The failed tests of the same run that are not kvconform checks, such as the user's tests."""
    built_in_cases: list[str] = []
    """The cases of the run that come with kvconform."""
    deselected: list[str] = []
    """The checks of the run's cases and models that options such as -k left out."""

    @property
    def engine_name(self) -> str:
        names = {"vLLM": self.versions.vllm, "LMCache": self.versions.lmcache}
        return " with ".join(f"{name} {version}" for name, version in names.items() if version) or "no engine"

    @property
    def case_ids(self) -> set[str]:
        return ({check.case for check in self.checks} - set(self.models)) | set(self.cases)

    @property
    def missing_hooks(self) -> dict[Hook, list[str]]:
        """Return each hook that did not apply to vLLM, with the cases that it affects."""
        cases = defaultdict(list)
        for name, case in sorted(self.cases.items()):
            for hook in case.deployment.hooks if case.deployment else ():
                if hook.problem:
                    cases[hook].append(name)
        return cases

    def case(self, name: str) -> CaseRecord:
        """Return the record of a case, which is empty if the run does not have the case."""
        return self.cases.get(name) or CaseRecord(model="")

    def has_hits(self, case: str) -> bool:
        return "" in self.case(case).hits_by_tier
