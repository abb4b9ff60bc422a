"""What makes a test a check: it takes a case or a model, through one of the kv_ fixtures."""

import pytest

from kvconform.cases.case import Subject
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.suite import Suite

SUITE = pytest.StashKey[Suite]()
MEASUREMENTS = pytest.StashKey[Measurements]()


def subject_of(item: object) -> Subject | None:
    parameters = (
        item.callspec.params if isinstance(item, pytest.Function) and hasattr(item, "callspec") else {}
    )
    subject = parameters.get("kv_case") or parameters.get("kv_model")
    return subject if isinstance(subject, Subject) else None
