"""The `Case` type: one workload on one deployment, as a case file describes it."""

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
    """The case's requests, written as a case folder."""
    SERVER = auto()
    """A server that the case's requests are sent to."""
    SIMULATION = auto()
    """Engine cores that run the case's load on a virtual clock."""


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """A test case: its requests, the deployment that serves them, and what is expected of the result."""

    id: str
    path: Path
    deployment: Deployment
    requests: keys.FixedKeys | keys.TraceKeys
    source: keys.Source | None
    """The source of the requests. A fixed case, whose prompts have one length and share nothing, has None."""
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
    uses_dp_balancer: bool = False
    """If true, vLLM's balancer chooses each request's data-parallel rank. Otherwise each session has one
    rank."""
    aborts: tuple[str, ...] = ()
    """The request states (running or waiting) in which the client aborts requests."""
    asks_for_logprobs: bool = False
    load: Load | None = None
    is_one_at_a_time: bool = False
    """If true, the case file has no `load`, and the simulation sends the requests as a server gets them."""
    deployment_file: Path | None = None
    """The file that `engine.config` names."""
    image: str | None = None
    is_advisory: bool = False
    """If true, a gate reports the case's cost but does not block on it."""
    is_derived: bool = False
    """If true, kvconform derived the case from another. It has no file, and gets only the checks under
    load."""
    varied_from: str | None = None
    """The id that the case had before --vary was applied."""
    variation: tuple[tuple[str, str], ...] = ()
    """The names and values from --vary that this case uses, as they were typed."""
    varied_flags: tuple[str, ...] = ()
    """The serve flags that --vary or fault injection set. They override --vllm-arg."""

    def __repr__(self) -> str:
        return f"Case({self.id})"

    @property
    def profile(self) -> Profile:
        return self.deployment.profile

    @property
    def resources(self) -> frozenset[CaseResource]:
        """Return what the case provides to checks, which also decides whether it is served or simulated."""
        if self.load:
            return frozenset({CaseResource.SIMULATION})
        return frozenset({CaseResource.FOLDER, CaseResource.SERVER})

    @property
    def has_injected_faults(self) -> bool:
        return bool(self.load and self.load.hostile)

    @property
    def has_user_log(self) -> bool:
        return isinstance(self.source, keys.FileSource) and not self.source.url

    @property
    def is_user_load(self) -> bool:
        """Return whether the case simulates the user's log or deployment file, without injected faults."""
        return bool(self.load and not self.load.hostile and (self.has_user_log or self.deployment_file))

    @property
    def runs_first(self) -> bool:
        """Return whether the case runs before all others, because its result is what the user waits for."""
        return self.is_user_load and not self.is_advisory

    @property
    def is_fixed(self) -> bool:
        return self.source is None

    @cached_property
    def reads_text(self) -> bool:
        """Return whether the source holds prompt text or messages, and not only lengths and hashes."""
        if isinstance(self.source, keys.FileSource):
            return holds_text(self.source_files, self.source) or (
                self.api != "completions" and not self.source.file
            )
        return isinstance(self.source, keys.GeneratedSource) and self.source.generator == keys.TOOLS_GENERATOR

    @property
    def sends_source_text(self) -> bool:
        """Return whether the source's text is sent.

        With `synthesize`, only its lengths and sharing are used.
        """
        return isinstance(self.requests, keys.TraceKeys) and not self.requests.synthesize and self.reads_text

    @property
    def has_generated_text(self) -> bool:
        return not (self.is_fixed or isinstance(self.source, keys.BasePairSource) or self.sends_source_text)

    @property
    def source_files(self) -> list[Path]:
        """Return the local files that the source names.

        A base pair's public file comes before its private file.
        """
        match self.source:
            case keys.FileSource(file=names):
                return [self.file(name) for name in ([names] if isinstance(names, str) else names)]
            case keys.BasePairSource(base_public=public, base_private=private):
                return [self.file(public), self.file(private)]
        return []

    @property
    def input_files(self) -> list[Path]:
        """Return every local file that the case is made from. No output may overwrite one of these."""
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
        """Return the path of a file that the case file names, relative to the case file."""
        return self.path.parent / user_path(name)


Subject = Case | Profile
"""What a check runs on: a case, or the server of a model profile without any case."""


def subject_id(subject: Subject) -> str:
    return subject.id if isinstance(subject, Case) else subject.name


def profile_of(subject: Subject) -> Profile:
    return subject.profile if isinstance(subject, Case) else subject
