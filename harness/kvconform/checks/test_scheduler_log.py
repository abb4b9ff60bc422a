"""This check reads a scheduler log that a real engine wrote earlier, and needs no running engine.

The log comes from the case's `scheduler_log` or from `--vllm-log`. The vLLM release is taken from the case,
or else from the log. If neither names one, the newest release that kvconform knows is assumed.
"""

from pathlib import Path

from kvconform.cases.case import Case
from kvconform.checks.messages import describe_alternative_rules, describe_unequal_hits
from kvconform.engines.logs import read_log
from kvconform.errors import SetupFailure
from kvconform.estimates.estimate import estimate
from kvconform.measuring.suite import Suite
from kvconform.releases import TESTED_VLLM, vllm_rules
from kvconform.traces.trace import Trace


def test_logged_first_starts_equal_the_estimate(
    kv_case: Case, kv_trace: Trace, kv_scheduler_log: tuple[Path, str | None], kv_suite: Suite
) -> None:
    """In a log of sequential requests, each request's hit when it is first scheduled equals the estimate."""
    path, stated_version = kv_scheduler_log
    log = read_log(path)
    deployment = kv_case.deployment
    version = stated_version or log.vllm_version or TESTED_VLLM[-1]
    starts = log.first_starts()
    if [start.prompt_tokens for start in starts] != kv_trace.input_lengths.tolist():
        raise SetupFailure(
            f"{path.name} is not a run of {kv_case.id}: "
            f"its {len(starts)} requests do not have the lengths of the case's {len(kv_trace)} requests. "
            "Record the log again while sending only this case, one request at a time."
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
    logged = [start.computed_tokens for start in starts]
    expected = hits_under(rules)
    assert logged == expected, (
        f"{describe_unequal_hits(kv_case, kv_trace, f'vLLM {version} reused', logged, expected)} "
        f"{describe_alternative_rules(logged, rules, hits_under)}\n"
        "The estimate uses the case's `engine` settings. Check that they match the server that wrote the log."
    )
