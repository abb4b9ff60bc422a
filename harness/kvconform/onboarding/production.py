"""A first comparison with the usage in a team's log, by an estimate and without an engine."""

import numpy as np

from kvconform.deployments.deployment import Deployment
from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE, estimate_ranks
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.production import HitAgreement, compare_hits, compare_prompts, logged_hit_rate
from kvconform.flags.parsing import SPECULATION_FLAG, last_of
from kvconform.layout import Layout, full_attention
from kvconform.models.shape import unusual_layers
from kvconform.onboarding.user_cases import at_each_end, tokens_in
from kvconform.onboarding.user_deployment import UserDeployment, release_of
from kvconform.releases import GATED_VLLM, vllm_rules
from kvconform.reports.production import agreement_lines
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace


def production_lines(team: UserDeployment, cache: Document, whole: Trace) -> list[str]:
    ends, release = at_each_end(team, cache), release_of(team) or GATED_VLLM[-1]
    prompts = list(filter(None, [compare_prompts(whole)]))
    trace = whole.select(np.flatnonzero(whole.fits(ends[0].longest_request)))
    if (rate := logged_hit_rate(trace)) is None:
        lack = "Your log has no cached tokens, so our hits cannot be compared with production's."
        return agreement_lines(prompts, [], "") + [lack] * bool(whole.tokens)
    if unusual_layers(ends[0].profile.config) or last_of(ends[0].flags, SPECULATION_FLAG):
        later = f"Your log has a hit rate of {rate:.1%}. For this model, `simulate` gives ours."
        return [*agreement_lines(prompts, [], ""), later]
    hits = [one for served in ends if (one := _estimated(team, served, release, trace))]
    return agreement_lines(prompts, [hits], f"By the rules of vLLM {release}, for one request at a time,")


def _estimated(team: UserDeployment, served: Deployment, release: str, trace: Trace) -> HitAgreement | None:
    """A tier counts as a cache of its size, and a router that goes by prefixes as one that keeps sessions."""
    described, size = team.engine().described, served.block_size or vllm_rules(release).default_block_size
    keeps_sessions = described.routing in ("session", "prefix") or described.replicas == 1
    engines = (trace.sessions if keeps_sessions else np.arange(len(trace))) % (described.replicas * served.dp)
    longest = int((trace.input_lengths + trace.output_lengths).max())
    blocks = max(
        served.num_blocks or tokens_in(served) // size, (served.tier_tokens or 0) // size, longest // size + 2
    )
    layout = Layout(
        groups=full_attention(size),
        block_size=size,
        num_blocks=None if served.tier and served.tier.is_ample else blocks,
        prefix_caching=served.prefix_caching or bool(served.tier),
    )
    hits = np.array(estimate_ranks(trace, engines, layout, release).per_request)
    return compare_hits(trace, hits, ideal_hits(trace, min(size, IDEAL_BLOCK_SIZE), with_replies=True))
