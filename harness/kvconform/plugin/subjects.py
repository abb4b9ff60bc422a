"""What makes a test a check: it takes a case or a model, through one of the kv_ fixtures."""

import pytest

from kvconform.cases.case import Subject
from kvconform.measuring.suite import Suite

SUITE = pytest.StashKey[Suite]()


def subject_of(item: object) -> Subject | None:
    parameters = (
        item.callspec.params if isinstance(item, pytest.Function) and hasattr(item, "callspec") else {}
    )
    subject = parameters.get("kv_case") or parameters.get("kv_model")
    return subject if isinstance(subject, Subject) else None


def takes(item: pytest.Item, *fixtures: str) -> bool:
    """Whether it needs any of these, directly or through another."""
    return isinstance(item, pytest.Function) and any(name in item.fixturenames for name in fixtures)


def is_live(item: pytest.Item) -> bool:
    return takes(item, "kv_evidence", "kv_probe_target", "kv_load")


def compares_hits(item: pytest.Item) -> bool:
    return takes(item, "kv_observed") or item.get_closest_marker("compares_hits") is not None
