"""One case: its requests, its deployment, and what is asked of it."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Literal

from kvconform.cases import keys
from kvconform.deployments.deployment import Deployment
from kvconform.load import Load
from kvconform.models.profiles import Profile
from kvconform.support.files import user_path
from kvconform.traces.readers.entries import Api
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.readers.reader import holds_text


class CaseResource(Enum):
    """Something that a case can provide to a check."""

    FOLDER = auto()
    """Its requests, written as a case folder."""
    SERVER = auto()
    """A server that its requests are sent to."""
    SIMULATION = auto()
    """Engine cores that run its load on a virtual clock."""


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    id: str
    path: Path
    deployment: Deployment
    requests: keys.FixedKeys | keys.TraceKeys
    source: keys.Source | None
    """None for a fixed case."""
    seed: int
    server_adds_bos: bool
    dataset: str | None
    snapshot: bool | Literal["hashed"]
    assumed_rules: str | None
    concurrency: int | None
    latency: keys.LatencyKey | None
    scheduler_log: keys.SchedulerLogKey | None
    expect: keys.Expectations
    config_files: tuple[Path, ...]
    api: Api = "completions"
    is_balanced: bool = False
    """vLLM chooses each request's rank. Otherwise its session does."""
    aborts: tuple[str, ...] = ()
    """The states in which requests are hung up on."""
    asks_for_logprobs: bool = False
    load: Load | None = None
    deployment_file: Path | None = None
    """As `engine.config` names it."""
    image: str | None = None
    is_advisory: bool = False
    """A gate reports its cost, but does not block on it."""
    is_derived: bool = False
    """It has no file of its own, and gets only the checks under load."""
    varied_from: str | None = None
    variation: tuple[tuple[str, str], ...] = ()
    """The id that it had before --vary, and that option's names and values, as they were typed."""
    varied_flags: tuple[str, ...] = ()
    """The settings among those. They win over --vllm-arg."""

    def __repr__(self) -> str:
        return f"Case({self.id})"

    @property
    def profile(self) -> Profile:
        return self.deployment.profile

    @property
    def resources(self) -> frozenset[CaseResource]:
        """What it provides to checks. This also chooses its driver."""
        return frozenset(
            {CaseResource.SIMULATION} if self.load else {CaseResource.FOLDER, CaseResource.SERVER}
        )

    @property
    def has_injected_faults(self) -> bool:
        return bool(self.load and self.load.hostile)

    @property
    def is_fixed(self) -> bool:
        return self.source is None

    @cached_property
    def reads_text(self) -> bool:
        if isinstance(self.source, keys.FileSource):
            return holds_text(self.source_files, self.source) or (
                self.api != "completions" and not self.source.file
            )
        return isinstance(self.source, keys.GeneratedSource) and self.source.generator == keys.TOOLS_GENERATOR

    @property
    def sends_its_text(self) -> bool:
        """A synthesis has only the source's lengths and sharing."""
        return isinstance(self.requests, keys.TraceKeys) and not self.requests.synthesize and self.reads_text

    @property
    def has_generated_text(self) -> bool:
        return not (self.is_fixed or isinstance(self.source, keys.BasePairSource) or self.sends_its_text)

    @property
    def source_files(self) -> list[Path]:
        """The local files that the source names. For a base pair, the public one and then the private one."""
        match self.source:
            case keys.FileSource(file=names):
                return [self.file(name) for name in ([names] if isinstance(names, str) else names)]
            case keys.BasePairSource(base_public=public, base_private=private):
                return [self.file(public), self.file(private)]
        return []

    @property
    def input_files(self) -> list[Path]:
        """Every local file that the case is made from, which no output may replace."""
        sources = [
            file for path in self.source_files for file in (trace_files([path]) if path.is_dir() else [path])
        ]
        log = [self.file(self.scheduler_log.file)] if self.scheduler_log else []
        return [
            self.path,
            *filter(None, [self.profile.path, self.deployment.chat_template]),
            *self.config_files,
            *sources,
            *log,
        ]

    def file(self, name: str) -> Path:
        return self.path.parent / user_path(name)


Subject = Case | Profile
"""What a check is about: a case, or a model's server as such."""


def subject_id(subject: Subject) -> str:
    return subject.id if isinstance(subject, Case) else subject.name


def profile_of(subject: Subject) -> Profile:
    return subject.profile if isinstance(subject, Case) else subject
