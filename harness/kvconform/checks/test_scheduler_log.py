"""A log from a real engine, with no engine running."""

from pathlib import Path

import pytest

from kvconform.cases.case import Case
from kvconform.cases.workload import Workload
from kvconform.checks.helpers import hit_differences, other_rules_verdict, require
from kvconform.engines.logs import read_log
from kvconform.errors import CheckFailure
from kvconform.estimates.releases import GATED_VLLM, vllm_rules
from kvconform.estimates.tiers import estimate


@pytest.mark.scheduler_log
def test_logged_first_starts_equal_the_estimate(
    case: Case, workload: Workload, scheduler_log: tuple[Path, str | None], assumed_rules: str | None
) -> None:
    """In a log of the case sent one request at a time, each first start reuses the estimated tokens."""
    path, version = scheduler_log
    log, lengths = read_log(path), workload.trace.input_lengths.tolist()
    version, starts = version or log.vllm_version or GATED_VLLM[-1], log.first_starts()
    if [start.prompt_tokens for start in starts] != lengths:
        raise CheckFailure(
            f"{path.name} is not a run of {case.id}: "
            f"its {len(starts)} requests do not have the lengths of the case's {len(lengths)}"
        )
    settings = case.engine
    block_size = settings.block_size or vllm_rules(version).default_block_size

    def hits_under(rules: str) -> list[int]:
        return estimate(
            workload.trace,
            vllm=rules,
            block_size=block_size,
            num_blocks=settings.num_blocks,
            prefix_caching=settings.prefix_caching,
        ).per_request

    observed, rules = [start.computed_tokens for start in starts], assumed_rules or version
    if problems := hit_differences(lengths, observed, hits_under(rules), f"vLLM {version} reused"):
        require(case.id, [problems[0], f"{problems[1]} {other_rules_verdict(observed, rules, hits_under)}"])
