"""Replaying the regression corpus. Each release runs once, on the cases of all the bugs that name it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.errors import EngineError
from kvconform.gating.corpus import Regression, Result, evaluate_regression
from kvconform.gating.installs import InstalledEnvironments
from kvconform.gating.results import refuse_foreign_files
from kvconform.gating.runs import SideRunner
from kvconform.gating.sides import EngineSide
from kvconform.installation.environments import environment_name
from kvconform.records.record import RunRecord
from kvconform.records.storage import record_text
from kvconform.releases import parse_version
from kvconform.support.outputs import write_text
from kvconform.support.progress import say


@dataclass(frozen=True)
class ReplayedRegression:
    """A bug of the corpus, whether its replay caught it, and what the replay observed."""

    regression: Regression
    result: Result
    observation: str


def replay(
    regressions: Sequence[Regression], runner: SideRunner, out: Path, keeps_engines: bool
) -> list[ReplayedRegression]:
    """Run the releases that the regressions name, save their records in `out`, and return each result."""
    # The releases run in version order, since neighbouring releases share most of their files.
    engines = sorted({engine for regression in regressions for engine in regression.engines}, key=_by_release)
    refuse_foreign_files([_record_path(out, engine) for engine in engines])
    installs = InstalledEnvironments()
    records, failures = {}, {}
    try:
        for engine in engines:
            cases = sorted({regression.case for regression in regressions if engine in regression.engines})
            installs.free_disk_space_for(engine)
            try:
                records[engine] = _run(runner, engine, cases, out)
            except EngineError as error:
                say(str(error))
                failures[engine] = str(error).partition("\n")[0]
    finally:
        if not keeps_engines:
            installs.keep_only()
    replayed = []
    for regression in regressions:
        if failure := next(filter(None, map(failures.get, regression.engines)), None):
            replayed.append(ReplayedRegression(regression, "inconclusive", failure))
        else:
            result, observation = evaluate_regression(
                regression, *(records[engine] for engine in regression.engines)
            )
            replayed.append(ReplayedRegression(regression, result, observation))
    return replayed


def _by_release(engine: EngineSide) -> tuple[object, ...]:
    return tuple(parse_version(release or "0") for release in (engine.vllm, engine.lmcache))


def _run(runner: SideRunner, engine: EngineSide, cases: list[str], out: Path) -> RunRecord:
    # The check that restarts vLLM is slow, and shows none of these bugs.
    selection = f"({' or '.join(f'[{case}]' for case in cases)}) and not vllm_restart"
    (record,) = replace(runner, pytest_arguments=["-m", "live", "-k", selection]).records(engine)
    write_text(_record_path(out, engine), record_text(record))
    return record


def _record_path(out: Path, engine: EngineSide) -> Path:
    assert engine.vllm
    return out / f"{environment_name(engine.vllm, engine.lmcache)}.json"
