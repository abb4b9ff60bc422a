"""Finds the subject of a check, which is the case or model that it takes through a kv_ fixture.

A test that has no subject is not a check.
"""

import pytest

from kvconform.cases.case import Subject
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.suite import Suite

SUITE = pytest.StashKey[Suite]()
MEASUREMENTS = pytest.StashKey[Measurements]()


def subject_of(item: object) -> Subject | None:
    """Return the case or model profile that a test runs on, or None if the test is not a check."""
    parameters = (
        item.callspec.params if isinstance(item, pytest.Function) and hasattr(item, "callspec") else {}
    )
    subject = parameters.get("kv_case") or parameters.get("kv_model")
    return subject if isinstance(subject, Subject) else None
