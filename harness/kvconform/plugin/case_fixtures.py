"""Fixtures that need no engine. Checks come sorted by case, so each of these is made once for a case."""

from pathlib import Path

import numpy as np
import pytest

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.prepared import PreparedCase, encode_folder
from kvconform.measuring.measurements import Measurements
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.suite import Suite
from kvconform.models.profiles import Profile
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.plugin.subjects import MEASUREMENTS, SUITE
from kvconform.plugin.workspace import workspace_of
from kvconform.support.directories import build_once
from kvconform.traces.trace import Trace


@pytest.fixture(scope="session")
def kv_suite(pytestconfig: pytest.Config) -> Suite:
    return pytestconfig.stash[SUITE]


@pytest.fixture(scope="session")
def kv_measurements(pytestconfig: pytest.Config) -> Measurements:
    return pytestconfig.stash[MEASUREMENTS]


@pytest.fixture(scope="session")
def kv_workspace(pytestconfig: pytest.Config) -> Path:
    return workspace_of(pytestconfig)


@pytest.fixture(scope="session")
def kv_case(request: pytest.FixtureRequest, kv_servers: ServerManager) -> Case:
    """The case under test. A test that takes it, or any fixture that is made from it, runs for each case."""
    # kv_servers is taken here so that the first servers start while the offline checks run.
    case: Case = request.param
    return case


@pytest.fixture(scope="session")
def kv_model(request: pytest.FixtureRequest) -> Profile:
    profile: Profile = request.param
    return profile


@pytest.fixture(scope="session")
def kv_tokenizer(kv_case: Case, kv_suite: Suite, kv_measurements: Measurements) -> Tokenizer:
    kv_measurements.add_model(kv_case.profile)
    return kv_suite.tokenizer(kv_case.profile)


@pytest.fixture(scope="session")
def kv_trace(kv_case: Case, kv_suite: Suite, kv_measurements: Measurements) -> Trace:
    """The case's requests: their times, lengths and shared prefixes."""
    with kv_measurements.preparing(kv_case):
        return kv_suite.workload(kv_case).trace


@pytest.fixture(scope="session")
def kv_prepared(
    kv_case: Case, kv_suite: Suite, kv_workspace: Path, kv_measurements: Measurements
) -> PreparedCase:
    with kv_measurements.preparing(kv_case):
        prepared = kv_suite.prepared(kv_case, kv_workspace)
    kv_measurements.add_dataset(prepared)
    return prepared


@pytest.fixture(scope="session")
def kv_folder(kv_prepared: PreparedCase) -> CaseFolder:
    assert kv_prepared.folder
    return kv_prepared.folder


@pytest.fixture
def kv_prompts(kv_prepared: PreparedCase) -> list[str | list[int]]:
    """Each request's prompt: text, or token ids in a fixed case."""
    return [body["prompt"][:] for body in kv_prepared.bodies]


@pytest.fixture(scope="session")
def kv_encoded(
    kv_case: Case, kv_folder: CaseFolder, kv_tokenizer: Tokenizer, kv_workspace: Path
) -> list[Tokens]:
    """Kept on disk, since the live checks need it again after all the offline ones."""

    def save(to: Path) -> None:
        prompts = encode_folder(kv_folder, kv_tokenizer)
        np.save(to / "tokens.npy", np.concatenate(prompts))
        np.save(to / "ends.npy", np.cumsum([len(prompt) for prompt in prompts]))

    saved = build_once(kv_workspace / kv_case.id / "encoded", save)
    return np.split(np.load(saved / "tokens.npy"), np.load(saved / "ends.npy")[:-1])


@pytest.fixture
def kv_scheduler_log(kv_case: Case, kv_suite: Suite) -> tuple[Path, str | None]:
    """The log, and the release that wrote it if the case says."""
    if kv_suite.recorded_log:
        return kv_suite.recorded_log, None
    assert kv_case.scheduler_log
    return kv_case.file(kv_case.scheduler_log.file), kv_case.scheduler_log.vllm
