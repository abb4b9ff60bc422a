"""How a check says where it applies, and what it needs."""

from collections.abc import Callable
from enum import Enum, auto

import pytest

from kvconform.cases.case import Case
from kvconform.engines.target import Capability


class EngineNeed(Enum):
    """A kind of engine that a check needs. plugin/applicability.py decides what follows from it."""

    WEIGHTS = auto()
    NO_WEIGHTS = auto()
    """Only a weightless worker has the shadow KV."""


def applies_to(predicate: Callable[[Case], object]) -> pytest.MarkDecorator:
    return pytest.mark.applies_to.with_args(predicate)


def needs(*needed: EngineNeed | Capability) -> pytest.MarkDecorator:
    return pytest.mark.needs.with_args(*needed)


def has_an_lmcache_server(case: Case) -> bool:
    return case.deployment.needs_lmcache and not has_a_tier_in_the_engine(case)


def has_a_tier_in_the_engine(case: Case) -> bool:
    return case.deployment.tier is not None and not case.deployment.tier.kind.has_own_server
