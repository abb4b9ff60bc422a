"""The pytest markers by which a check declares which cases it applies to, and what it needs of an engine."""

from collections.abc import Callable
from enum import Enum, auto

import pytest

from kvconform.cases.case import Case
from kvconform.engines.target import Capability


class EngineNeed(Enum):
    """The kind of engine that a check needs. plugin/applicability.py decides whether the check can run."""

    WEIGHTS = auto()
    """A server with real model weights."""
    NO_WEIGHTS = auto()
    """A weightless server, which is the only kind that has the shadow KV."""
    SIMULATION = auto()
    """Engine cores that kvconform starts and steps itself."""


def applies_to(predicate: Callable[[Case], object]) -> pytest.MarkDecorator:
    """Return a marker that runs a check only on the cases for which `predicate` is true."""
    return pytest.mark.applies_to.with_args(predicate)


def needs(*needed: EngineNeed | Capability) -> pytest.MarkDecorator:
    """Return a marker that declares the kind of engine, or the engine capabilities, that a check requires."""
    return pytest.mark.needs.with_args(*needed)


def has_lmcache_server(case: Case) -> bool:
    return case.deployment.needs_lmcache and not has_in_process_connector(case)


def has_in_process_connector(case: Case) -> bool:
    """Return whether the case has a KV connector that runs in the engine's process, without a server."""
    return case.deployment.connector is not None and not case.deployment.connector.kind.has_own_server
