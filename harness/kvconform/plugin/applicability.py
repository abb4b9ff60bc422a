"""Whether a check applies to a case, with the engine that the run names. Only this module decides that."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import pytest

from kvconform.cases.case import Case, CaseResource, Subject, profile_of
from kvconform.checks.marks import EngineNeed
from kvconform.engines.target import Capability, Target, lacking
from kvconform.measuring.suite import Suite
from kvconform.models.shape import is_simple
from kvconform.releases import MODELS_BUILD_WITHOUT_A_GPU, has_reached

_RESOURCES_BY_FIXTURE = {
    "kv_folder": CaseResource.FOLDER,
    "kv_prompts": CaseResource.FOLDER,
    "kv_scheduler_log": CaseResource.FOLDER,
    "kv_evidence": CaseResource.SERVER,
    "kv_probe_target": CaseResource.SERVER,
    "kv_load": CaseResource.SIMULATION,
}
_REQUIREMENTS = pytest.StashKey["Requirements"]()


@dataclass(frozen=True)
class Requirements:
    """What a check asks for, through its fixtures and its markers."""

    needs: frozenset[CaseResource | EngineNeed | Capability]
    predicates: tuple[Callable[[Case], object], ...]
    reads_a_log: bool
    probes_behaviours: bool
    sends_the_case: bool
    """It has the case's own traffic sent, and so puts the case's hits into the record."""
    uses_the_estimate: bool
    compares_hits: bool

    @property
    def is_live(self) -> bool:
        return not self.needs.isdisjoint({CaseResource.SERVER, CaseResource.SIMULATION})


def requirements_of(item: pytest.Item) -> Requirements:
    if _REQUIREMENTS not in item.stash:
        fixtures = set(item.fixturenames) if isinstance(item, pytest.Function) else set()
        resources = [resource for name, resource in _RESOURCES_BY_FIXTURE.items() if name in fixtures]
        stated = [need for marker in item.iter_markers("needs") for need in marker.args]
        item.stash[_REQUIREMENTS] = Requirements(
            needs=frozenset([*resources, *stated]),
            predicates=tuple(marker.args[0] for marker in item.iter_markers("applies_to")),
            reads_a_log="kv_scheduler_log" in fixtures,
            probes_behaviours="kv_behaviours" in fixtures,
            sends_the_case=not fixtures.isdisjoint({"kv_pass", "kv_load"}),
            uses_the_estimate="kv_expected" in fixtures,
            compares_hits="kv_observed" in fixtures or item.get_closest_marker("compares_hits") is not None,
        )
    return item.stash[_REQUIREMENTS]


class ExclusionKind(Enum):
    """A way in which a check does not apply."""

    NO_CHECK = auto()
    """Its rule says nothing about the case, as one for fixed cases about a trace. It gets no test id."""
    LEFT_OUT = auto()
    """The run does not name the engine that it needs. The summary says how to include it."""
    SERVER_LACKS = auto()
    """The server lacks a capability. That is a skip on the user's server, and a failure on kvconform's."""


@dataclass(frozen=True)
class Exclusion:
    """Why a check does not apply, and what would make it apply."""

    kind: ExclusionKind
    reason: str = ""
    fix: str = ""


def why_excluded(
    check: Requirements, subject: Subject, suite: Suite, target: Target | None = None
) -> Exclusion | None:
    """Return None if the check applies. Without a `target`, this is as much as is known before a start."""
    if isinstance(subject, Case) and not _is_about(check, subject, suite):
        return Exclusion(ExclusionKind.NO_CHECK)
    if check.is_live and (missing := _missing_engine(check, subject, suite)):
        return Exclusion(ExclusionKind.LEFT_OUT, *missing)
    lacked = [one for one in Capability if target and one in check.needs - target.capabilities]
    return Exclusion(ExclusionKind.SERVER_LACKS, *lacked[0].value) if lacked else None


def require_applicable(item: pytest.Item, subject: Subject, suite: Suite, target: Target) -> None:
    """Raise the reason why a selected check does not apply to the server that it got, if there is one."""
    if excluded := why_excluded(requirements_of(item), subject, suite, target):
        raise lacking(target, excluded.reason, excluded.fix)


def _is_about(check: Requirements, case: Case, suite: Suite) -> bool:
    if case.is_derived and not check.is_live:
        return False
    if not check.needs.intersection(CaseResource) <= case.resources:
        return False
    if check.reads_a_log and not (suite.recorded_log or case.scheduler_log):
        return False
    return all(predicate(case) for predicate in check.predicates)


def _missing_engine(check: Requirements, subject: Subject, suite: Suite) -> tuple[str, str] | None:
    """Return the kind of check that the run's engine cannot make, with the way to include it."""
    choice, profile = suite.choice, profile_of(subject)
    start_it = "give --vllm VERSION or --vllm-python PATH"
    uses_lmcache = isinstance(subject, Case) and subject.deployment.needs_lmcache
    if CaseResource.SIMULATION in check.needs and (not choice or choice.url):
        return "checks under load", start_it
    if uses_lmcache and not (choice and choice.lmcache):
        return "LMCache checks", "give --lmcache VERSION, with a vLLM"
    if not choice:
        return "live checks", "give --vllm VERSION, --vllm-python PATH or --vllm-url URL"
    if EngineNeed.WEIGHTS in check.needs and choice.weightless:
        return "latency budgets", "give --vllm-url of a server with real weights"
    if choice.url and choice.lmcache and not uses_lmcache:
        return "checks of vLLM alone", "run them on a server without LMCache"
    if EngineNeed.NO_WEIGHTS in check.needs and not choice.weightless:
        return "checks of the shadow KV", start_it
    if not (choice.url or is_simple(profile.config) or has_reached(choice.vllm, MODELS_BUILD_WITHOUT_A_GPU)):
        return "live checks of window, Mamba and MLA models", "give a newer vLLM, or --vllm-url"
    served = [one for one in suite.profiles.values() if one.served_names & set(choice.served_names)]
    if (served or (choice.url and profile.borrows_tokenizer)) and profile not in served:
        return f"live checks of {profile.name}", "give --vllm-url of a server with that model"
    return None
