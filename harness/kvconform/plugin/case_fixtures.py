"""Fixtures that need no engine."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pytest

from kvconform.cases.case import Case
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.folder import CaseFolder
from kvconform.cases.materialize import materialize_case
from kvconform.cases.workload import Workload
from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.plugin.outcomes import Notes, notes_of
from kvconform.plugin.suite import SUITE, Suite
from kvconform.support.places import build_once
from kvconform.traces.trace import Trace

T = TypeVar("T")


class Memo:
    """Results, and failures, for the case in hand. Checks come sorted by case, so the last one's can go."""

    def __init__(self) -> None:
        self._case = ""
        self._results: dict[str, Any] = {}

    def once(self, case: str, name: str, make: Callable[[], T]) -> T:
        if case != self._case:
            self._case, self._results = case, {}
        if name not in self._results:
            try:
                self._results[name] = make()
            except Exception as error:
                self._results[name] = error
        if isinstance(self._results[name], Exception):
            raise self._results[name]
        result: T = self._results[name]
        return result


@pytest.fixture(scope="session")
def suite(pytestconfig: pytest.Config) -> Suite:
    return pytestconfig.stash[SUITE]


@pytest.fixture(scope="session")
def memo() -> Memo:
    return Memo()


@pytest.fixture(scope="session")
def workspace(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One folder for all the workers of this machine."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ and base.name.startswith("popen-") else base
    (shared / "kvconform").mkdir(exist_ok=True)
    return shared / "kvconform"


@pytest.fixture
def notes(request: pytest.FixtureRequest) -> Notes:
    return notes_of(request.node)


@pytest.fixture
def trace_access(suite: Suite) -> TraceAccess:
    return suite.access


@pytest.fixture
def tokenizer(case: Case, suite: Suite, notes: Notes) -> Tokenizer:
    loaded = suite.tokenizer(case.profile)
    notes.model.update(fingerprint=loaded.fingerprint, origin=loaded.origin)
    return loaded


@pytest.fixture
def workload(case: Case, suite: Suite) -> Workload:
    return suite.workload(case)


@pytest.fixture
def trace(workload: Workload) -> Trace:
    return workload.trace


@pytest.fixture
def folder(
    case: Case, workload: Workload, tokenizer: Tokenizer, workspace: Path, memo: Memo, notes: Notes
) -> CaseFolder:
    def materialized() -> CaseFolder:
        root = workspace / case.id / "case"
        try:
            # The marker's lock and its appearing only on success make this once for all workers.
            build_once(
                workspace / case.id / "done", lambda _: materialize_case(case, workload, tokenizer, root)
            )
        except InputError as error:
            raise InputError(f"{case.path}: {error}") from None
        return CaseFolder(root)

    made = memo.once(case.id, "folder", materialized)
    notes.case["dataset"] = {
        "requests": len(workload.trace),
        "dropped": workload.dropped,
        "prompt_tokens": int(workload.trace.input_lengths.sum()),
        "sha256": made.manifest["private_jsonl_sha256"],
    }
    return made


def encode_folder(folder: CaseFolder, tokenizer: Tokenizer) -> list[Tokens]:
    """Each written prompt as a server would take it."""
    texts = {
        special: tokenizer.encode_all(
            [
                row.body["prompt"]
                for row in folder.rows
                if isinstance(row.body["prompt"], str) and row.adds_special_tokens == special
            ],
            special,
        )
        for special in (False, True)
    }
    return [
        next(texts[row.adds_special_tokens])
        if isinstance(row.body["prompt"], str)
        else np.array(row.body["prompt"], dtype=np.int32)
        for row in folder.rows
    ]


@pytest.fixture
def encoded(case: Case, folder: CaseFolder, tokenizer: Tokenizer, memo: Memo) -> list[Tokens]:
    return memo.once(case.id, "encoded", lambda: encode_folder(folder, tokenizer))


@pytest.fixture
def assumed_rules(case: Case, suite: Suite) -> str | None:
    return suite.options.assume_rules or case.assumed_rules


@pytest.fixture
def scheduler_log(case: Case, suite: Suite) -> tuple[Path, str | None]:
    """The log, and the release that wrote it if the case says."""
    if suite.recorded_log:
        return suite.recorded_log, None
    return case.file(case.spec["scheduler_log"]["file"]), case.spec["scheduler_log"]["vllm"]
