"""This check reads a log that a real engine wrote earlier, and needs no running engine.

The log is the case's `scheduler_log`, or `--vllm-log`. The release is the one that the case names, else the
one in the log, else the newest that kvconform knows.
"""

from pathlib import Path

from kvconform.cases.case import Case
from kvconform.checks.messages import other_rules_that_fit, unequal_hits
from kvconform.engines.logs import read_log
from kvconform.errors import SetupFailure
from kvconform.estimates.estimate import estimate
from kvconform.measuring.suite import Suite
from kvconform.releases import GATED_VLLM, vllm_rules
from kvconform.traces.trace import Trace


def test_logged_first_starts_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_scheduler_log: tuple[Path, str | None], kv_suite: Suite
) -> None:
    """In a log of the case sent one request at a time, each first start reuses the estimated tokens."""
    path, stated_version = kv_scheduler_log
    log, deployment = read_log(path), kv_case.deployment
    version, starts = stated_version or log.vllm_version or GATED_VLLM[-1], log.first_starts()
    if [start.prompt_tokens for start in starts] != kv_trace.input_lengths.tolist():
        raise SetupFailure(
            f"{path.name} is not a run of {kv_case.id}: "
            f"its {len(starts)} requests do not have the lengths of the case's {len(kv_trace)}"
        )

    def hits_under(rules: str) -> list[int]:
        return estimate(
            kv_trace.without_replies(),
            vllm=rules,
            block_size=deployment.block_size or vllm_rules(version).default_block_size,
            num_blocks=deployment.num_blocks,
            prefix_caching=deployment.prefix_caching,
        ).per_request

    rules = kv_suite.options.assume_rules or kv_case.assumed_rules or version
    logged, expected = [start.computed_tokens for start in starts], hits_under(rules)
    assert logged == expected, (
        f"{unequal_hits(kv_case, kv_trace, f'vLLM {version} reused', logged, expected)} "
        f"{other_rules_that_fit(logged, rules, hits_under)}"
    )
