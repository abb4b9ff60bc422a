"""Probes a server for its behaviours, such as its default block size, without relying on its version.

The values are stored in run records and compared between them, so their wording must not change.
"""

from dataclasses import replace

from kvconform.clients.metrics import COUNTERS
from kvconform.deployments.deployment import CACHING_FLAG, Deployment
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.errors import Unsupported
from kvconform.flags.parsing import Flag
from kvconform.measuring.events import observe_removals, observe_wire_format
from kvconform.measuring.passes import send_concurrently
from kvconform.models.hardware import Hardware
from kvconform.models.profiles import Profile
from kvconform.models.shape import non_full_attention_kind
from kvconform.releases import freeing_rule_name

Behaviours = dict[str, str | int | None]
"""Each behaviour's value by its name. The value is None if the server does not let kvconform observe it."""

_MAX_TOKENS_WEIGHTLESS = 2**15
# A server with real weights may run on a CPU, so probes use fewer tokens there, above all output tokens.
_MAX_TOKENS_WITH_WEIGHTS = 2**13
_MAX_OUTPUT_WITH_WEIGHTS = 16
_CLAMPED_OUTPUT_TOKENS = 4


def probe_deployment(profile: Profile, hardware: str | Hardware | None = None) -> Deployment:
    """Return the deployment on which a model's behaviours are probed.

    The engine chooses the block size. A full-attention model gets a cache that is small enough to fill.
    """
    deployment = Deployment(profile, hardware=hardware, is_probe=True)
    if not non_full_attention_kind(profile.config):
        # Only this branch enables KV events, because older releases then treat all layers as full attention.
        return replace(deployment, num_blocks=100, max_model_len=1024, publishes_events=True)
    # Other models can have blocks of thousands of tokens, and older releases cache Mamba only if asked to.
    length = min(profile.max_model_len, _MAX_TOKENS_WITH_WEIGHTS)
    flags = [Flag(CACHING_FLAG)]
    if "compress_ratios" in profile.config:  # Such a model, like DeepSeek V4, supports only an FP8 KV cache.
        flags.append(Flag("--kv-cache-dtype", ("fp8",)))
    return replace(deployment, max_model_len=length, flags=tuple(flags))


def longest_prompt(target: Target, output: int) -> int:
    """Return the length of the longest prompt that fits in one request with `output` output tokens."""
    return max(target.layout.longest_request - output, 1)


def observe_behaviours(target: Target) -> Behaviours:
    """Run every probe that the server supports, and return each behaviour's value."""
    block_size = target.layout.block_size
    may_reset = Capability.RESET in target.capabilities
    aligned = probe_body(2 * block_size)
    salt = new_salt()
    cold = target.complete(aligned, salt)
    warm = target.complete(aligned, salt)
    max_tokens = _MAX_TOKENS_WEIGHTLESS if target.weightless else _MAX_TOKENS_WITH_WEIGHTS
    may_fill = (
        may_reset
        and target.layout.is_plain_attention
        and warm.hit
        and target.layout.usable_tokens <= max_tokens
    )
    may_send_longest = may_reset and (target.weightless or target.layout.longest_request <= max_tokens)
    return {
        "default_block_size": block_size if Capability.DEFAULT_BLOCK_SIZE in target.capabilities else None,
        "freeing_rule": _freeing_rule(target) if may_fill else None,
        "last_token_rule": _last_token_rule(warm, block_size) if warm.hit else None,
        "details_without_hit": "null" if cold.cached_tokens is None else f"cached_tokens: {cold.hit}",
        "over_long_request": _over_long_reply(target) if may_send_longest else None,
        "reset_reply": _reset_reply(target) if may_reset else None,
        "metric_names": _metric_names(target),
        "counters_recount_waiting": _recounts_waiting(target) if may_fill else None,
        "event_format": observe_wire_format(target) if target.events else None,
        "removal_events": observe_removals(target) if target.events and may_fill else None,
    }


def _last_token_rule(warm: Reply, block_size: int) -> str:
    """Describe how much of a fully cached, block-aligned prompt the engine computes again."""
    recomputed = warm.prompt_tokens - warm.hit
    amounts = {0: "nothing", 1: "its last token", block_size: "its last block"}
    return f"a fully cached prompt recomputes {amounts.get(recomputed, f'{recomputed} tokens')}"


def _freeing_rule(target: Target) -> str:
    """Return whether freed blocks without a hash go to the front or the back of the free queue, in words.

    A one-token request leaves only an unhashed block. If that block goes to the front, all such requests
    reuse it, and a cached prompt survives as many of them as there are blocks.
    """
    body = probe_body(target.layout.block_size + 1)
    salt = new_salt()
    target.complete(body, salt)
    for _ in range(target.layout.num_blocks or 0):
        target.complete(probe_body(1, variant=1), salt)
    return freeing_rule_name(to_front=target.complete(body, salt).hit > 0)


def _over_long_reply(target: Target) -> str:
    """Describe the server's reply to a request whose prompt plus `max_tokens` exceeds the length limit."""
    body = probe_body(target.layout.longest_request - _CLAMPED_OUTPUT_TOKENS) | {
        "max_tokens": 4 * _CLAMPED_OUTPUT_TOKENS
    }
    answer = target.try_complete(body, new_salt())
    if isinstance(answer, int):
        return str(answer)
    return (
        "200, output clamped" if answer.completion_tokens <= _CLAMPED_OUTPUT_TOKENS else "200, output in full"
    )


def _reset_reply(target: Target) -> str | None:
    try:
        return target.reset()
    except Unsupported:
        return None


def _metric_names(target: Target) -> str:
    """List the metrics that the checks read and that this server exposes."""
    exposed = {sample.name for sample in target.metrics().samples}
    read_by_checks = {name for key in ("queries", "hits", "preemptions") for name in COUNTERS[key]}
    return (
        ", ".join(sorted(exposed & {*read_by_checks, "vllm:cache_config_info"}))
        or "none that kvconform reads"
    )


def _recounts_waiting(target: Target) -> str | None:
    """Return "yes" if the query counter counts a request again while it waits for free blocks, else "no".

    The probe sends twice the cache's capacity at once, so that requests must wait. Return None if the counter
    is missing or the server had other traffic.
    """
    length = target.layout.longest_request
    prompt = length * 2 // 3
    output = length - prompt if target.weightless else min(length - prompt, _MAX_OUTPUT_WITH_WEIGHTS)
    count = 2 * target.layout.usable_tokens // prompt + 3
    observed = send_concurrently(target, [probe_body(prompt, index, output) for index in range(count)], count)
    if observed.had_other_traffic or "queries" not in observed.counters:
        return None
    return "yes" if observed.counters["queries"] > count * prompt else "no"
