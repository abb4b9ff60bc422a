"""What a server must be able to do for a measurement. Each of these raises where it cannot."""

import math

from kvconform.deployments.deployment import Deployment
from kvconform.engines.target import Capability, Target, lacking
from kvconform.estimates.vllm import blocks_held
from kvconform.layout import tier_name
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
