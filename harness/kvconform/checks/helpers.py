"""What the checks have in common: declaring where they apply, and saying what went wrong."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import pytest

from kvconform.cases.case import Case
from kvconform.engines.engine import Engine
from kvconform.engines.logs import EngineLog
from kvconform.engines.metrics import COUNTERS
from kvconform.engines.runs import Run
from kvconform.errors import CheckFailure, Unsupported
from kvconform.estimates.releases import VLLM_RULES, vllm_rules

_PROBLEMS_SHOWN = 5


def applies_to(predicate: Callable[[Case], object]) -> pytest.MarkDecorator:
    return pytest.mark.applies_to.with_args(predicate)


def require(subject: str, problems: Iterable[str | None]) -> None:
    """Fail with the first few of the problems, if there are any."""
    found = filter(None, problems)
    shown = list(itertools.islice(found, _PROBLEMS_SHOWN))
    if more := sum(1 for _ in found):
        shown.append(f"and {more} more")
    if shown:
        raise CheckFailure(f"{subject}, " + "\n".join(shown))


def require_equal(subject: str, what: str, found: object, expected: object) -> None:
    require(subject, [unequal(what, found, expected)])


def unequal(what: str, found: object, expected: object) -> str | None:
    return None if found == expected else f"{what}: {found}, expected {expected}"


def hit_differences(
    lengths: Sequence[int], observed: Sequence[int], expected: Sequence[int], reused: str
) -> list[str]:
    """The first request that differs and how many do, or nothing."""
    differing = [
        index for index, pair in enumerate(zip(observed, expected, strict=True)) if pair[0] != pair[1]
    ]
    if not differing:
        return []
    first = differing[0]
    return [
        f"request {first} ({lengths[first]} prompt tokens): {reused} {observed[first]}, "
        f"expected {expected[first]}",
        f"{len(differing)} of {len(observed)} requests differ.",
    ]


def other_rules_verdict(observed: list[int], version: str, hits_under: Callable[[str], list[int]]) -> str:
    others = {rules.freeing_rule: rules.since for rules in VLLM_RULES}
    del others[vllm_rules(version).freeing_rule]
    fitting = next((rule for rule, since in others.items() if hits_under(since) == observed), None)
    return f'All {len(observed)} fit the rule "{fitting}".' if fitting else "No other known rule set fits."


def cannot(engine: Engine, reason: str, fix: str) -> NoReturn:
    """A server of ours was started with all that it needs, so there this is a failure and not a skip."""
    raise CheckFailure(f"{engine.name}: {reason}") if engine.ours else Unsupported(f"{reason}. {fix}")


def require_quiet(engine: Engine, run: Run) -> None:
    if run.had_other_traffic:
        cannot(engine, "the server had other traffic", "Run against an idle server.")


def reported_hits(engine: Engine, run: Run) -> list[int]:
    if not run.reports_hits:
        cannot(
            engine,
            "the usage has no prompt_tokens_details",
            "Start vLLM with --enable-prompt-tokens-details.",
        )
    if not engine.lmcache and run.counters.get("external_queries"):
        cannot(engine, "the server has a KV connector", "If it is LMCache, give --lmcache VERSION.")
    return run.hits


def counter_problems(engine: Engine, run: Run, expected: dict[str, int]) -> Iterator[str | None]:
    for key, value in expected.items():
        name = COUNTERS[key][0]
        # LMCache's counters appear only once they have grown.
        found = run.counters.get(key, 0 if key.startswith("lmcache") else None)
        yield (
            f"{engine.name} has no metric {name}"
            if found is None
            else unequal(f"{name} grew by", found, value)
        )


def local_counter_problems(engine: Engine, run: Run) -> Iterator[str | None]:
    require_quiet(engine, run)
    queried = sum(reply.prompt_tokens for reply in run.replies) if engine.geometry.prefix_caching else 0
    return counter_problems(engine, run, {"queries": queried, "hits": sum(reported_hits(engine, run))})


def log_of(engine: Engine, run: Run) -> EngineLog:
    if not (run.log and run.log.starts):
        cannot(
            engine,
            "no scheduler log has this run's starts",
            "Start vLLM with the logging scheduler (docs/gating.md), and give its output with --vllm-log.",
        )
    return run.log


def first_start_problems(engine: Engine, run: Run) -> Iterator[str | None]:
    logged = {run.index_of(name): starts[0] for name, starts in log_of(engine, run).starts.items()}
    for index, (reply, hit) in enumerate(zip(run.replies, reported_hits(engine, run), strict=True)):
        start = logged.get(index)
        found = start and (start.prompt_tokens, start.computed_tokens)
        yield unequal(
            f"request {index}: prompt and hit at its first start in the log",
            found,
            (reply.prompt_tokens, hit),
        )


def token_count_problems(run: Run, inputs: Sequence[int], outputs: Sequence[int]) -> Iterator[str | None]:
    for index, (reply, prompt, output) in enumerate(zip(run.replies, inputs, outputs, strict=True)):
        yield unequal(f"request {index}: prompt tokens", reply.prompt_tokens, prompt)
        yield unequal(f"request {index}: completion tokens", reply.completion_tokens, output)
