"""Which checks run on which cases, and in what order."""

from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from kvconform.cases.case import Case
from kvconform.engines.logs import read_log
from kvconform.errors import InputError
from kvconform.models.profiles import Profile
from kvconform.plugin.suite import SUITE, Suite, profile_of
from kvconform.support.places import CHECKS

LEFT_OUT = pytest.StashKey[dict[str, int]]()
_BEHAVIOURS_CHECK = "test_behaviours_are_observed"


def _is_check(function: pytest.Function) -> bool:
    return function.path.parent.samefile(CHECKS)


def subject_of(item: object) -> Case | Profile | None:
    """The case or the model that a check is about, and None for any other test."""
    if not (isinstance(item, pytest.Function) and _is_check(item) and hasattr(item, "callspec")):
        return None
    subject = item.callspec.params.get("case") or item.callspec.params.get("model")
    return subject if isinstance(subject, Case | Profile) else None


def subject_id(subject: Case | Profile) -> str:
    return subject.id if isinstance(subject, Case) else subject.name


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not _is_check(metafunc.definition):
        return
    suite = metafunc.config.stash[SUITE]
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", suite.cases, ids=subject_id)
    elif "model" in metafunc.fixturenames:
        metafunc.parametrize("model", suite.profiles.values(), ids=subject_id)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    """A rule that says nothing about a case, as one for fixed cases about a trace, is no check."""
    made = yield
    return [item for item in made if _is_meaningful(item)] if isinstance(made, list) else made


def _is_meaningful(item: pytest.Item) -> bool:
    case = subject_of(item)
    if not isinstance(case, Case):
        return True
    if item.get_closest_marker("scheduler_log"):
        return bool(item.config.stash[SUITE].recorded_log) or "scheduler_log" in case.spec
    return all(marker.args[0](case) for marker in item.iter_markers("applies_to"))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    suite, collected = config.stash[SUITE], list(items)
    yield  # -k and -m have had their say after this

    reasons = {item: _why_left_out(item, suite) for item in items} | _logs_of_other_cases(items, suite)
    config.stash[LEFT_OUT] = dict(Counter(filter(None, reasons.values())))
    config.hook.pytest_deselected(items=[item for item in items if reasons[item]])
    items[:] = [item for item in items if not reasons[item]]
    if suite.options.run_record:
        items += _missing_probes(items, collected, suite)
    items.sort(key=lambda item: _order(item, suite))

    for item in items:
        if isinstance(item, pytest.Function) and (subject := subject_of(item)):
            for deviation in suite.deviations:
                if deviation.covers(item.originalname, subject_id(subject), suite.target):
                    item.add_marker(
                        pytest.mark.xfail(reason=deviation.reason, strict=True, raises=AssertionError)
                    )


def _why_left_out(item: pytest.Item, suite: Suite) -> str | None:
    subject, target = subject_of(item), suite.target
    if not (subject and item.get_closest_marker("live")):
        return None
    uses_lmcache = isinstance(subject, Case) and subject.lmcache is not None
    if uses_lmcache and not (target and target.lmcache):
        return "LMCache checks: give --lmcache VERSION, with a vLLM"
    if not target:
        return "live checks: give --vllm VERSION, --vllm-python PATH or --vllm-url URL"
    if item.get_closest_marker("needs_weights") and target.weightless:
        return "latency budgets: give --vllm-url of a server with real weights"
    if target.url and target.lmcache and not uses_lmcache:
        return "checks of vLLM alone: run them on a server without LMCache"
    served = [one for one in suite.profiles.values() if {one.name, one.tokenizer} & set(target.served_names)]
    if served and profile_of(subject) not in served:
        return f"live checks of {profile_of(subject).name}: give --vllm-url of a server with that model"
    return None


def _logs_of_other_cases(items: list[pytest.Item], suite: Suite) -> dict[pytest.Item, str | None]:
    """A user's log is checked against the cases whose prompt lengths it has. With none, the check fails."""
    if not suite.recorded_log:
        return {}
    logged = sorted(start.prompt_tokens for start in read_log(suite.recorded_log).first_starts())
    checks = [item for item in items if item.get_closest_marker("scheduler_log")]
    matching = []
    for item in checks:
        with suppress(InputError):  # the case's own checks report this
            case = subject_of(item)
            if isinstance(case, Case) and sorted(suite.workload(case).trace.input_lengths.tolist()) == logged:
                matching.append(item)
    others = [item for item in checks if item not in (matching or checks[:1])]
    return dict.fromkeys(others, "log checks of cases that --vllm-log is not a run of")


def _missing_probes(
    selected: list[pytest.Item], collected: list[pytest.Item], suite: Suite
) -> list[pytest.Item]:
    """A live run's record has the behaviours, however narrow its -k."""
    live = {
        profile_of(one) for item in selected if item.get_closest_marker("live") and (one := subject_of(item))
    }
    return [
        item
        for item in collected
        if item.name.startswith(_BEHAVIOURS_CHECK)
        and subject_of(item) in live
        and item not in selected
        and not _why_left_out(item, suite)
    ]


def _order(item: pytest.Item, suite: Suite) -> tuple[int, str, str, bool]:
    """A case's checks together, and live ones by server, so that nothing is made or started twice."""
    subject = subject_of(item)
    if subject is None:
        return 1, "", "", False
    if not item.get_closest_marker("live"):
        return 0, "", subject_id(subject), False
    return 2, repr(suite.server_for(subject)), subject_id(subject), "restart" in item.name
