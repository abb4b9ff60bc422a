"""The fixtures that need no engine. Checks run sorted by case, so each fixture is set up once for a case."""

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
    """The case under test. A test that uses this fixture, directly or not, runs once for each case."""
    # This fixture requests kv_servers so that the first servers start while the offline checks run.
    case: Case = request.param
    return case


@pytest.fixture(scope="session")
def kv_model(request: pytest.FixtureRequest) -> Profile:
    """The model profile under test. A test that uses this fixture runs once for each model."""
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
    """The case with its workload, its tokenizer and, if it has one, its case folder."""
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
    """The token ids of each prompt.

    They are saved on disk, because the live checks need them again after all offline checks have run.
    """

    def save(folder: Path) -> None:
        prompts = encode_folder(kv_folder, kv_tokenizer)
        np.save(folder / "tokens.npy", np.concatenate(prompts))
        np.save(folder / "ends.npy", np.cumsum([len(prompt) for prompt in prompts]))

    saved = build_once(kv_workspace / kv_case.id / "encoded", save)
    return np.split(np.load(saved / "tokens.npy"), np.load(saved / "ends.npy")[:-1])


@pytest.fixture
def kv_scheduler_log(kv_case: Case, kv_suite: Suite) -> tuple[Path, str | None]:
    """The path of the recorded scheduler log, and the vLLM version that wrote it if the case states one."""
    if kv_suite.recorded_log:
        return kv_suite.recorded_log, None
    assert kv_case.scheduler_log
    return kv_case.file(kv_case.scheduler_log.file), kv_case.scheduler_log.vllm
