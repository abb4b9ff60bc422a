"""Checks that a server can support a measurement. Each function raises an error if the server cannot."""

import math

from kvconform.deployments.deployment import Deployment
from kvconform.engines.target import Capability, Target, missing_feature_error
from kvconform.estimates.vllm import blocks_held
from kvconform.layout import connector_name
from kvconform.traces.trace import Trace


def require(target: Target, *needed: Capability) -> None:
    """Raise an error that gives the reason and the fix if the server lacks one of these capabilities."""
    for capability in needed:
        if capability not in target.capabilities:
            raise missing_feature_error(target, *capability.value)


def require_deployment(target: Target, wanted: Deployment, trace: Trace, shares_nothing: bool) -> None:
    """Raise an error unless the server has the settings that a case asks for, and all its requests fit."""
    layout = target.layout

    def mismatch_error(difference: str) -> Exception:
        fix = "Start the server with the case's settings, or change the case's."
        return missing_feature_error(
            target, f"the server's settings do not match the case: {difference}", fix
        )

    # A Mamba model's block size is not compared, because vLLM enlarges blocks to fit the Mamba state.
    if not layout.has_mamba_state and wanted.block_size not in (
        None,
        layout.block_size,
        *(group.block_size for group in layout.groups),
    ):
        raise mismatch_error(f"block_size is {layout.block_size}, and the case needs {wanted.block_size}")
    if wanted.num_blocks not in (None, layout.num_blocks):
        raise mismatch_error(f"num_blocks is {layout.num_blocks}, and the case needs {wanted.num_blocks}")
    # The prompts of a fixed case share no prefix, so it can run with prefix caching on or off.
    if wanted.prefix_caching != layout.prefix_caching and (target.started_by_kvconform or not shares_nothing):
        raise mismatch_error(
            f"prefix_caching is {layout.prefix_caching}, and the case needs {wanted.prefix_caching}"
        )
    longest = (trace.input_lengths + trace.output_lengths).max()
    max_blocks = blocks_held(trace, layout.block_size).max()
    if longest > (layout.max_model_len or math.inf) or (
        layout.is_plain_attention and max_blocks >= (layout.num_blocks or math.inf)
    ):
        raise mismatch_error(f"a request of {longest} tokens does not fit in its max_model_len or KV cache")
    if wanted.dp > layout.ranks:
        raise mismatch_error(
            f"it has {layout.ranks} of the {wanted.dp} data-parallel ranks that the case needs"
        )
    if wanted.connector and not (target.started_by_kvconform or wanted.connector.is_unbounded):
        fix = "Gate the release with --vllm, and --lmcache if it has one."
        reason = "the case sets the KV connector's capacity, which kvconform cannot set on a running server"
        raise missing_feature_error(target, reason, fix)
    if wanted.connector:
        if not isinstance(target.connector, wanted.connector.kind):
            raise mismatch_error(
                f"it does not use {connector_name(wanted.connector.kind.key)}, which the case needs"
            )
        target.connector.require_fit(layout)
