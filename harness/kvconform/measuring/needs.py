"""What a check needs of a target before it can say anything. Each of these raises where that is missing."""

import math

from kvconform.deployments.deployment import Deployment
from kvconform.errors import CannotJudge, OurFailure, Unsupported
from kvconform.estimates.vllm import blocks_held
from kvconform.flags.masking import quoted
from kvconform.layout import tier_name
from kvconform.measuring.observation import Observation
from kvconform.targets.clocked import Clocked, Run
from kvconform.targets.target import Capability, Target, lacking, out_of_reach
from kvconform.traces.trace import Trace


def require(target: Target, *needed: Capability) -> None:
    for capability in needed:
        if capability not in target.capabilities:
            raise lacking(target, *capability.value)


def require_deployment(target: Target, wanted: Deployment, trace: Trace, shares_nothing: bool) -> None:
    """The server is what a case asks for, and its requests fit."""
    layout = target.layout

    def other_geometry(how: str) -> Exception:
        fix = "Start the server with the case's settings, or change the case's."
        return lacking(target, f"the server has another geometry: {how}", fix)

    # vLLM enlarges the blocks to fit a state.
    if not layout.has_states and wanted.block_size not in (
        None,
        layout.block_size,
        *(group.block_size for group in layout.groups),
    ):
        raise other_geometry(f"block_size is {layout.block_size}, and the case needs {wanted.block_size}")
    if wanted.num_blocks not in (None, layout.num_blocks):
        raise other_geometry(f"num_blocks is {layout.num_blocks}, and the case needs {wanted.num_blocks}")
    # A fixed case shares nothing, so it can run with caching on or off.
    if wanted.prefix_caching != layout.prefix_caching and (target.is_ours or not shares_nothing):
        raise other_geometry(
            f"prefix_caching is {layout.prefix_caching}, and the case needs {wanted.prefix_caching}"
        )
    longest = (trace.input_lengths + trace.output_lengths).max()
    most_blocks = blocks_held(trace, layout.block_size).max()
    if longest > (layout.max_model_len or math.inf) or (
        layout.is_plain and most_blocks >= (layout.num_blocks or math.inf)
    ):
        raise other_geometry(f"a request of {longest} tokens does not fit")
    if wanted.dp > layout.ranks:
        raise other_geometry(f"it has {layout.ranks} of the {wanted.dp} ranks that the case needs")
    if wanted.tier and not (target.is_ours or wanted.tier.is_ample):
        fix = "Gate the release with --vllm, and --lmcache if it has one."
        raise lacking(target, "the case sets its tier's capacity, and a running server has its own", fix)
    if wanted.tier:
        if not isinstance(target.tier, wanted.tier.kind):
            raise other_geometry(f"it does not have {tier_name(wanted.tier.kind.key)} behind it")
        target.tier.require_fit(layout)


def require_quiet(target: Target, observed: Observation) -> None:
    if observed.had_other_traffic:
        raise lacking(target, "the server had other traffic", "Run against an idle server.")


def why_hits_are_unknown(target: Target, observed: Observation) -> Exception | None:
    if not observed.reports_hits:
        fix = "Start vLLM with --enable-prompt-tokens-details."
        return lacking(target, "the usage has no prompt_tokens_details", fix)
    if not target.tier and observed.counters.get("external_queries"):
        return lacking(target, "the server has a KV connector", "If it is LMCache, give --lmcache VERSION.")
    return None


def require_hits(target: Target, observed: Observation) -> None:
    if problem := why_hits_are_unknown(target, observed):
        raise problem


def require_hits_by_tier(target: Target, observed: Observation) -> None:
    if not observed.reports_tiers:
        fix = "It takes the LMCacheMPConnector of a release that reports them."
        raise out_of_reach(target, "replies have no cached_token_stats", fix)


def require_log(target: Target, observed: Observation) -> None:
    if not observed.log.starts:
        fix = "Start vLLM with the logging scheduler (docs/running.md), and give its output with --vllm-log."
        causes = "".join(f" ({hook.name}: {hook.problem})" for hook in target.hooks if hook.problem)
        raise out_of_reach(target, f"no scheduler log has this run's starts{causes}", fix)


def require_an_unbroken_watch(observed: Observation) -> None:
    """Wrong KV that was found before the worker stopped checking is still a finding."""
    if (cause := observed.log.kv_unchecked) and not any(
        wrong for _, wrong in observed.log.kv_checks.values()
    ):
        raise OurFailure(f"the shadow KV stopped judging, as {quoted(cause, ())}")


def require_shadow_kv(target: Target, observed: Observation) -> None:
    if target.unfollowed:
        raise CannotJudge(f"the shadow KV does not follow {target.unfollowed}")
    require_an_unbroken_watch(observed)
    if not observed.log.kv_checks:
        raise out_of_reach(target, "no log has the shadow KV's checks", "Give its log with --vllm-log.")


def require_an_end(runs: list[Run]) -> None:
    if runs[-1].fault:
        raise Unsupported(
            "the load did not run to its end, which test_every_request_ends_under_load tells of"
        )


def require_shadow_kv_under_load(target: Clocked, runs: list[Run]) -> None:
    require_an_end(runs)
    if target.description.unfollowed:
        raise CannotJudge(f"the shadow KV does not follow {target.description.unfollowed}")
    if cause := next(filter(None, (core.why_kv_is_unchecked for core in runs[0].cores)), None):
        raise OurFailure(f"the shadow KV stopped judging, as {quoted(cause, ())}")
    if unchecked := [row.index for row in runs[0].all_rows if row.wrong_kv is None and row.starts]:
        raise OurFailure(f"the shadow KV never saw request {unchecked[0]}")
