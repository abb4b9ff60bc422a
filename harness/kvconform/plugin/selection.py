"""Decides which checks run on which cases, and in what order."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pytest

from kvconform.boundaries.shared import sweep_key
from kvconform.cases.case import Case, CaseResource, profile_of, subject_id
from kvconform.engines.logs import read_log
from kvconform.errors import InputError
from kvconform.measuring.suite import Suite
from kvconform.plugin.applicability import ExclusionKind, requirements_of, why_excluded
from kvconform.plugin.subjects import SUITE, subject_of
from kvconform.records.record import NOT_SELECTED, Unmeasured
from kvconform.support.documents import suggestion


class Selection(msgspec.Struct, frozen=True):
    """What test collection left out or warned about, for the summary and the run record."""

    left_out: dict[str, int] = {}
    """The number of checks that were left out, by reason."""
    warnings: list[str] = []
    reads_a_log: bool = False
    deselected: list[tuple[str, str]] = []
    """Each check that options such as -k left out, with the id of its case or model."""
    unsent: dict[str, Unmeasured] = {}
    """Each case whose traffic no selected check sends, with the reason."""


SELECTION = pytest.StashKey[Selection]()
_SWEEP_NUMBERS = pytest.StashKey[dict[object, int]]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    suite = metafunc.config.stash[SUITE]
    if "kv_case" in metafunc.fixturenames:
        metafunc.parametrize("kv_case", suite.cases, ids=subject_id, indirect=True)
    elif "kv_model" in metafunc.fixturenames:
        metafunc.parametrize("kv_model", list(suite.profiles.values()), ids=subject_id, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    """Drop each combination of a check and a case to which the check is irrelevant."""
    collected = yield
    return [item for item in collected if _is_meaningful(item)] if isinstance(collected, list) else collected


def _is_meaningful(item: pytest.Item) -> bool:
    subject = subject_of(item)
    excluded = subject and why_excluded(requirements_of(item), subject, item.config.stash[SUITE])
    return not (excluded and excluded.kind is ExclusionKind.NO_CHECK)


def pytest_itemcollected(item: pytest.Item) -> None:
    if subject := subject_of(item):
        check = requirements_of(item)
        if check.is_live:
            item.add_marker(pytest.mark.live)
        # Grouping makes one xdist worker prepare each case and start each server. It also keeps two workers
        # from disturbing each other on the user's running server.
        server = f"server-{item.config.stash[SUITE].server_number(subject)}"
        if CaseResource.SERVER in check.needs:
            group = server
        elif check.sweeps_boundaries and isinstance(subject, Case):
            sweeps = item.config.stash.setdefault(_SWEEP_NUMBERS, {})
            group = f"boundaries-{sweeps.setdefault(sweep_key(subject), len(sweeps))}"
        else:
            group = subject_id(subject)
        item.add_marker(pytest.mark.xdist_group(group))
        if check.sweeps_boundaries:
            item.add_marker(pytest.mark.boundaries)
        if CaseResource.SIMULATION in check.needs:
            item.add_marker(pytest.mark.clocked)
        if isinstance(subject, Case) and subject.has_injected_faults:
            item.add_marker(pytest.mark.hostile)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Deselect the checks that the run's engine cannot run, add the behaviour probes, and sort the rest."""
    suite = config.stash[SUITE]
    collected = list(items)
    yield  # Other plugins apply -k and -m here.

    chosen = set(items)
    reasons = {item: _why_left_out(item, suite) for item in items} | _logs_of_other_cases(items, suite)
    config.hook.pytest_deselected(items=[item for item in items if reasons[item]])
    items[:] = [item for item in items if not reasons[item]]
    probes = _missing_probes(items, collected, suite) if suite.options.run_record else []
    items += probes
    # Replace pytest's order, which follows fixture parameters, with one that starts each server only once.
    positions = {item: position for position, item in enumerate(collected)}
    items.sort(key=lambda item: (_sort_key(item, suite), positions.get(item, 0) if subject_of(item) else 0))
    config.stash[SELECTION] = Selection(
        dict(Counter(filter(None, reasons.values()))),
        list(_unmatched_deviations(collected, suite)),
        any(requirements_of(item).reads_a_log for item in items),
        _names_of([item for item in collected if item not in chosen and item not in probes]),
        _unsent_cases(collected, chosen, reasons),
    )


def _names_of(items: list[pytest.Item]) -> list[tuple[str, str]]:
    """Return each check's function name with the id of its case or model."""
    return [
        (item.originalname, subject_id(subject))
        for item in items
        if isinstance(item, pytest.Function) and (subject := subject_of(item))
    ]


def _why_left_out(item: pytest.Item, suite: Suite) -> str | None:
    subject = subject_of(item)
    excluded = subject and why_excluded(requirements_of(item), subject, suite)
    return f"{excluded.reason}: {excluded.fix}" if excluded else None


def _unsent_cases(
    collected: list[pytest.Item], chosen: set[pytest.Item], left_out: dict[pytest.Item, str | None]
) -> dict[str, Unmeasured]:
    """Return the reason for each case whose traffic none of the remaining checks sends."""
    senders: dict[str, list[pytest.Item]] = {}
    for item in collected:
        case = subject_of(item)
        if isinstance(case, Case):
            senders.setdefault(case.id, [])
            if requirements_of(item).sends_the_case:
                senders[case.id].append(item)
    unsent = {}
    for name, items in senders.items():
        reasons = [left_out[item] for item in items if item in chosen]
        if not items:
            unsent[name] = Unmeasured("left_out", "none of the run's checks measures its hits")
        elif not reasons:
            unsent[name] = Unmeasured("not_selected", NOT_SELECTED)
        elif all(reasons):
            unsent[name] = Unmeasured("left_out", f"the run left out {reasons[0]}")
    return unsent


def _logs_of_other_cases(items: list[pytest.Item], suite: Suite) -> dict[pytest.Item, str | None]:
    """Return the log checks to leave out, because --vllm-log is not a log of their case, with that reason.

    A log matches a case if it has the same prompt lengths. If no case matches, the first check is kept, so
    that it fails and reports the mismatch.
    """
    if not suite.recorded_log:
        return {}
    logged = sorted(start.prompt_tokens for start in read_log(suite.recorded_log).first_starts())
    checks = [item for item in items if requirements_of(item).reads_a_log]
    matching = []
    for item in checks:
        with suppress(InputError):  # The case's checks report this error.
            case = subject_of(item)
            if isinstance(case, Case) and sorted(suite.workload(case).trace.input_lengths.tolist()) == logged:
                matching.append(item)
    others = [item for item in checks if item not in (matching or checks[:1])]
    return dict.fromkeys(others, "log checks of cases whose requests are not the ones in --vllm-log")


def _missing_probes(
    selected: list[pytest.Item], collected: list[pytest.Item], suite: Suite
) -> list[pytest.Item]:
    """Return the behaviour probes to add back, so that a run record has them whatever -k selects."""
    served = [item for item in selected if CaseResource.SERVER in requirements_of(item).needs]
    models = {profile_of(subject) for item in served if (subject := subject_of(item))}
    probes = [
        item for item in collected if requirements_of(item).probes_behaviours and subject_of(item) in models
    ]
    return [item for item in probes if item not in selected and not _why_left_out(item, suite)]


def _unmatched_deviations(collected: list[pytest.Item], suite: Suite) -> Iterator[str]:
    """Yield a warning for each known deviation that names no collected check.

    An entry for another release, or for a check that -k left out, still counts as matching.
    """
    checks = _names_of(collected)
    names = sorted({name for name, _ in checks})
    for deviation in suite.deviations:
        if not any(deviation.matches(*check) for check in checks):
            if deviation.check in names:
                advice = "Correct its case, or remove the entry."
            else:
                advice = suggestion(deviation.check, names)
            entry = f"{deviation.check}[{deviation.case}]"
            yield f"Warning: the known deviation {entry} matches no check. {advice}"


def _sort_key(item: pytest.Item, suite: Suite) -> tuple[int, int, bool, str, int]:
    """Return a test's sort key, which groups checks by case and by server so that nothing is set up twice.

    The user's own load comes first, then offline checks, the user's other tests, checks on servers, the other
    simulated checks, and the boundary sweeps. On one server the probes come after the cases, so that a probe
    that overwhelms the server costs no case.
    """
    subject = subject_of(item)
    if subject is None:
        return 1, 0, False, "", False
    if requirements_of(item).sweeps_boundaries and not suite.options.vllm_url:
        return 4, 0, False, subject_id(subject), False
    is_first = isinstance(subject, Case) and subject.runs_first
    if not (is_first or requirements_of(item).is_live):
        return 0, 0, False, subject_id(subject), False
    if is_first or CaseResource.SIMULATION in requirements_of(item).needs:
        # The high end of a guessed cache size may take its results from the low end.
        is_high_end = isinstance(subject, Case) and subject.deployment.guess_end == "high"
        return -1 if is_first else 3, 0, is_high_end, subject_id(subject), False
    lateness = sum(2 if mark.kwargs.get("last") else 1 for mark in item.iter_markers("disturbs_server"))
    return 2, suite.server_number(subject), not isinstance(subject, Case), subject_id(subject), lateness
