"""A case sent to a real engine, one request at a time."""

from collections.abc import Callable

import pytest

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.checks import helpers
from kvconform.checks.helpers import applies_to, require
from kvconform.engines.engine import Engine
from kvconform.engines.runs import Run, expected_hits
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.tiers import Estimate
from kvconform.models.tokenizer import Tokens
from kvconform.traces.trace import Trace

pytestmark = pytest.mark.live


@applies_to(lambda case: not case.is_fixed)
def test_server_tokenizes_as_we_do(
    case: Case, folder: CaseFolder, encoded: list[Tokens], engine: Engine
) -> None:
    """/tokenize gives the same ids as our tokenizer, for every text prompt."""
    for index, (row, ours) in enumerate(zip(folder.rows, encoded, strict=True)):
        if isinstance(row.body["prompt"], str):
            body = {
                "model": engine.model,
                "prompt": row.body["prompt"],
                "add_special_tokens": row.adds_special_tokens,
            }
            if (response := engine.client.call("/tokenize", body)).status_code == 404:
                helpers.cannot(engine, "/tokenize is not there", "Let it through any proxy in front of vLLM.")
            theirs = engine.client.parsed("/tokenize", response)["tokens"]
            if theirs != ours.tolist():
                require(
                    case.id, [f"request {index}: the server's {len(theirs)} tokens are not our {len(ours)}"]
                )


def test_token_counts_equal_the_case(case: Case, trace: Trace, run: Run) -> None:
    """The usage has each request's prompt and completion lengths."""
    require(
        case.id,
        helpers.token_count_problems(run, trace.input_lengths.tolist(), trace.output_lengths.tolist()),
    )


@applies_to(lambda case: not case.lmcache)
def test_hits_equal_the_estimate(
    case: Case,
    trace: Trace,
    engine: Engine,
    run: Run,
    expected: Estimate,
    assumed_rules: str | None,
    shrink: Callable[[], str | None],
) -> None:
    """Each request's cached_tokens is the estimate, with no tolerance."""
    hits = helpers.reported_hits(engine, run)
    problems = helpers.hit_differences(
        trace.input_lengths.tolist(), hits, expected.per_request, f"{engine.name} reused"
    )
    if problems:
        # Other traffic can evict our blocks, but under our salt it can never add a hit.
        if all(found <= most for found, most in zip(hits, ideal_hits(trace, 1).tolist(), strict=True)):
            helpers.require_quiet(engine, run)
        verdict = helpers.other_rules_verdict(
            hits,
            assumed_rules or engine.version,
            lambda rules: expected_hits(trace, engine, rules).per_request,
        )
        require(case.id, [problems[0], f"{problems[1]} {verdict}", shrink()])


@applies_to(lambda case: not case.lmcache and (case.is_fixed or not case.engine.prefix_caching))
def test_nothing_hits(case: Case, engine: Engine, run: Run) -> None:
    """A fixed case, and any case with caching off, reuses no token at all."""
    hits = enumerate(helpers.reported_hits(engine, run))
    require(case.id, (f"request {index}: {engine.name} reused {hit} tokens" for index, hit in hits if hit))


def test_log_agrees_with_usage(case: Case, engine: Engine, run: Run) -> None:
    """Each request's first start in the scheduler's log has the prompt length and the hit of its usage."""
    require(case.id, helpers.first_start_problems(engine, run))


@applies_to(lambda case: not case.lmcache)
def test_counters_agree_with_usage(case: Case, engine: Engine, run: Run) -> None:
    """The prefix-cache counters grow by the sums of the prompt lengths and of the hits."""
    require(case.id, helpers.local_counter_problems(engine, run))
