"""Decides whether a check applies to a case with the run's engine. No other module decides that."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import pytest

from kvconform.cases.case import Case, CaseResource, Subject, profile_of
from kvconform.checks.marks import EngineNeed
from kvconform.engines.target import Capability, Target, missing_feature_error
from kvconform.measuring.suite import Suite
from kvconform.models.shape import is_plain_attention
from kvconform.plugin.subjects import SUITE
from kvconform.releases import GPU_FREE_MODELS_SINCE, has_reached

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
    """What a check needs in order to run, as its fixtures and markers declare."""

    needs: frozenset[CaseResource | EngineNeed | Capability]
    predicates: tuple[Callable[[Case], object], ...]
    reads_a_log: bool
    probes_behaviours: bool
    sends_the_case: bool
    """True if the check sends the case's traffic, and so puts the case's hits into the run record."""
    uses_the_estimate: bool
    compares_hits: bool
    sweeps_boundaries: bool

    @property
    def is_live(self) -> bool:
        """True if the check needs an engine, either as a server or in a simulation."""
        return self.sweeps_boundaries or not self.needs.isdisjoint(
            {CaseResource.SERVER, CaseResource.SIMULATION}
        )


def requirements_of(item: pytest.Item) -> Requirements:
    if _REQUIREMENTS not in item.stash:
        fixtures = set(item.fixturenames) if isinstance(item, pytest.Function) else set()
        resources = [resource for name, resource in _RESOURCES_BY_FIXTURE.items() if name in fixtures]
        marked_needs = [need for marker in item.iter_markers("needs") for need in marker.args]
        # The boundary sweep starts engine cores for itself, unless the user's server is all that there is.
        if "kv_boundaries" in fixtures and item.config.stash[SUITE].options.vllm_url:
            resources.append(CaseResource.SERVER)
        item.stash[_REQUIREMENTS] = Requirements(
            needs=frozenset([*resources, *marked_needs]),
            predicates=tuple(marker.args[0] for marker in item.iter_markers("applies_to")),
            reads_a_log="kv_scheduler_log" in fixtures,
            probes_behaviours="kv_behaviours" in fixtures,
            sends_the_case=not fixtures.isdisjoint({"kv_pass_or_crash", "kv_load"}),
            uses_the_estimate="kv_expected" in fixtures,
            compares_hits="kv_observed" in fixtures or item.get_closest_marker("compares_hits") is not None,
            sweeps_boundaries="kv_boundaries" in fixtures,
        )
    return item.stash[_REQUIREMENTS]


class ExclusionKind(Enum):
    """A way in which a check does not apply."""

    NO_CHECK = auto()
    """The check is irrelevant to the case, like a fixed-case check to a trace case. It gets no test id."""
    LEFT_OUT = auto()
    """The run does not have the engine that the check needs. The summary says how to include the check."""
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
    """Return why a check does not apply to a case or model, or None if it applies.

    Without a `target`, the answer rests only on what is known before a server starts.
    """
    if isinstance(subject, Case) and not _is_relevant(check, subject, suite):
        return Exclusion(ExclusionKind.NO_CHECK)
    if check.is_live and (missing := _missing_engine(check, subject, suite)):
        return Exclusion(ExclusionKind.LEFT_OUT, *missing)
    if target:
        lacked = check.needs - target.capabilities
        for capability in Capability:
            if capability in lacked:
                return Exclusion(ExclusionKind.SERVER_LACKS, *capability.value)
    return None


def require_applicable(item: pytest.Item, subject: Subject, suite: Suite, target: Target) -> None:
    """Raise an error that gives the reason if a selected check does not apply to the server that it got."""
    if excluded := why_excluded(requirements_of(item), subject, suite, target):
        raise missing_feature_error(target, excluded.reason, excluded.fix)


def _is_relevant(check: Requirements, case: Case, suite: Suite) -> bool:
    if case.is_derived and not check.is_live:
        return False
    if not check.needs.intersection(CaseResource) <= case.resources:
        return False
    if check.reads_a_log and not (suite.recorded_log or case.scheduler_log):
        return False
    return all(predicate(case) for predicate in check.predicates)


def _missing_engine(check: Requirements, subject: Subject, suite: Suite) -> tuple[str, str] | None:
    """Return the kind of check and how to include it, if the run's engine cannot run this check.

    The summary joins the two phrases, as in "Left out 12 checks under load: give --vllm VERSION".
    """
    choice = suite.choice
    profile = profile_of(subject)
    weightless_fix = "give --vllm VERSION or --vllm-python PATH"
    uses_lmcache = isinstance(subject, Case) and subject.deployment.needs_lmcache
    if CaseResource.SIMULATION in check.needs and (not choice or choice.url):
        return "checks under load", weightless_fix
    if uses_lmcache and not (choice and choice.lmcache):
        return "LMCache checks", "give --lmcache VERSION together with --vllm, --vllm-python or --vllm-url"
    if not choice:
        return "live checks", "give --vllm VERSION, --vllm-python PATH or --vllm-url URL"
    if EngineNeed.SIMULATION in check.needs and choice.url:
        return "boundary checks of crashes, KV contents and accounting", weightless_fix
    if EngineNeed.WEIGHTS in check.needs and choice.weightless:
        return "latency budgets", "give --vllm-url of a server with real weights"
    if choice.url and choice.lmcache and not uses_lmcache:
        return "checks of vLLM alone", "run them on a server without LMCache"
    if EngineNeed.NO_WEIGHTS in check.needs and not choice.weightless:
        return "checks of the shadow KV", weightless_fix
    if not (
        choice.url or is_plain_attention(profile.config) or has_reached(choice.vllm, GPU_FREE_MODELS_SINCE)
    ):
        return "live checks of sliding-window, Mamba and MLA models", "give a newer vLLM, or --vllm-url"
    served_profiles = [
        other for other in suite.profiles.values() if other.served_names & set(choice.served_names)
    ]
    if (served_profiles or (choice.url and profile.borrows_tokenizer)) and profile not in served_profiles:
        return f"live checks of {profile.name}", "give --vllm-url of a server with that model"
    return None
