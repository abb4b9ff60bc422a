"""Compares kvconform's prompt lengths and estimated hits with the usage in the user's log, with no engine."""

import numpy as np

from kvconform.deployments.deployment import Deployment
from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE, estimate_ranks
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.production import HitAgreement, compare_hits, compare_prompts, logged_hit_rate
from kvconform.flags.parsing import SPECULATION_FLAG, last_flag
from kvconform.layout import Layout, full_attention_groups
from kvconform.models.shape import non_full_attention_kind
from kvconform.onboarding.user_cases import cache_capacity_tokens, deployments_per_cache_size
from kvconform.onboarding.user_deployment import UserDeployment, release_of
from kvconform.releases import TESTED_VLLM, vllm_rules
from kvconform.reports.production import agreement_lines
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace


def production_lines(user_deployment: UserDeployment, cache: Document, full_trace: Trace) -> list[str]:
    """Return the lines in which `init` says whether kvconform's numbers agree with the log's usage."""
    deployments = deployments_per_cache_size(user_deployment, cache)
    release = release_of(user_deployment) or TESTED_VLLM[-1]
    prompts = list(filter(None, [compare_prompts(full_trace)]))
    trace = full_trace.select(np.flatnonzero(full_trace.fits(deployments[0].longest_request)))
    if (rate := logged_hit_rate(trace)) is None:
        lines = agreement_lines(prompts, [], "")
        if full_trace.tokens:
            lines.append(
                "Your log has no cached tokens, so kvconform's hits cannot be compared with production's. "
                "vLLM reports them with --enable-prompt-tokens-details."
            )
        return lines
    if non_full_attention_kind(deployments[0].profile.config) or last_flag(
        deployments[0].flags, SPECULATION_FLAG
    ):
        note = (
            f"Your log has a hit rate of {rate:.1%}. `init` cannot estimate hits for this model and its "
            "flags, so run `kvconform simulate` to get kvconform's hit rate."
        )
        return [*agreement_lines(prompts, [], ""), note]
    hits = list(
        filter(
            None, (_compare_estimated_hits(user_deployment, served, release, trace) for served in deployments)
        )
    )
    return agreement_lines(prompts, [hits], f"By the rules of vLLM {release}, for one request at a time,")


def _compare_estimated_hits(
    user_deployment: UserDeployment, served: Deployment, release: str, trace: Trace
) -> HitAgreement | None:
    """Estimate each request's hit on this deployment, and compare the hits with the logged ones.

    A CPU tier counts as a GPU cache of the same size.
    """
    block_size = served.block_size or vllm_rules(release).default_block_size
    engines = user_deployment.engine_of_each_request(trace)
    longest = int((trace.input_lengths + trace.output_lengths).max())
    blocks = max(
        served.num_blocks or cache_capacity_tokens(served) // block_size,
        (served.tier_tokens or 0) // block_size,
        longest // block_size + 2,
    )
    layout = Layout(
        groups=full_attention_groups(block_size),
        block_size=block_size,
        num_blocks=None if served.connector and served.connector.is_unbounded else blocks,
        prefix_caching=served.prefix_caching or bool(served.connector),
    )
    hits = np.array(estimate_ranks(trace, engines, layout, release).per_request)
    return compare_hits(trace, hits, ideal_hits(trace, min(block_size, IDEAL_BLOCK_SIZE), with_replies=True))
