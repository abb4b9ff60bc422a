"""An engine's behaviours, from what it does and never from what its version number claims."""

from dataclasses import replace

from kvconform.clients.metrics import COUNTERS
from kvconform.deployments.deployment import CACHING_FLAG, Deployment
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.errors import Unsupported
from kvconform.flags.parsing import Flag
from kvconform.measuring.events import observe_removals, observe_wire_format
from kvconform.measuring.passes import send_together
from kvconform.models.hardware import Hardware
from kvconform.models.profiles import Profile
from kvconform.models.shape import unusual_layers
from kvconform.releases import freeing_rule_name

Behaviours = dict[str, str | int | None]
"""None for what a server does not let us see."""

_MOST_TOKENS_WEIGHTLESS = 2**15
# With real weights, perhaps on a CPU, each token costs time, and an output token the most.
_MOST_TOKENS_WITH_WEIGHTS = 2**13
_LONGEST_OUTPUT_WITH_WEIGHTS = 16
_CLAMPED_TO = 4


def probe_deployment(profile: Profile, hardware: str | Hardware | None = None) -> Deployment:
    """A cache small enough to fill, with the block size left to the engine."""
    deployment = Deployment(profile, hardware=hardware, is_probe=True)
    if not unusual_layers(profile.config):
        # Events only here, since with them older releases treat every layer as full attention.
        return replace(deployment, num_blocks=100, max_model_len=1024, publishes_events=True)
    # Their blocks can be of thousands of tokens, and older releases cache for Mamba only when asked to.
    length = min(profile.max_model_len, _MOST_TOKENS_WITH_WEIGHTS)
    is_only_in_fp8 = "compress_ratios" in profile.config  # as DeepSeek V4 is
    flags = (Flag(CACHING_FLAG), *[Flag("--kv-cache-dtype", ("fp8",))] * is_only_in_fp8)
    return replace(deployment, max_model_len=length, flags=flags)


def longest_prompt(target: Target, output: int) -> int:
    """That a probe can send, with this many tokens of output."""
    return max(target.layout.longest_request - output, 1)


def observe_behaviours(target: Target) -> Behaviours:
    size, may_reset = target.layout.block_size, Capability.RESET in target.capabilities
    aligned, salt = probe_body(2 * size), new_salt()
    cold, warm = target.complete(aligned, salt), target.complete(aligned, salt)
    most_tokens = _MOST_TOKENS_WEIGHTLESS if target.weightless else _MOST_TOKENS_WITH_WEIGHTS
    may_fill = (
        may_reset and target.layout.is_plain and warm.hit and target.layout.usable_tokens <= most_tokens
    )
    may_send_longest = may_reset and (target.weightless or target.layout.longest_request <= most_tokens)
    return {
        "default_block_size": size if Capability.DEFAULT_BLOCK_SIZE in target.capabilities else None,
        "freeing_rule": _freeing_rule(target) if may_fill else None,
        "last_token_rule": _last_token_rule(warm, size) if warm.hit else None,
        "details_without_hit": "null" if cold.cached_tokens is None else f"cached_tokens: {cold.hit}",
        "over_long_request": _over_long_reply(target) if may_send_longest else None,
        "reset_reply": _reset_reply(target) if may_reset else None,
        "metric_names": _metric_names(target),
        "counters_recount_waiting": _recounts_waiting(target) if may_fill else None,
        "event_format": observe_wire_format(target) if target.events else None,
        "removal_events": observe_removals(target) if target.events and may_fill else None,
    }


def _last_token_rule(warm: Reply, block_size: int) -> str:
    recomputed = warm.prompt_tokens - warm.hit
    amounts = {0: "nothing", 1: "its last token", block_size: "its last block"}
    return f"a fully cached prompt recomputes {amounts.get(recomputed, f'{recomputed} tokens')}"


def _freeing_rule(target: Target) -> str:
    """One-token requests leave only an unhashed block. From the front, they all reuse the same one."""
    body, salt = probe_body(target.layout.block_size + 1), new_salt()
    target.complete(body, salt)
    for _ in range(target.layout.num_blocks or 0):
        target.complete(probe_body(1, variant=1), salt)
    return freeing_rule_name(to_front=target.complete(body, salt).hit > 0)


def _over_long_reply(target: Target) -> str:
    body = probe_body(target.layout.longest_request - _CLAMPED_TO) | {"max_tokens": 4 * _CLAMPED_TO}
    answer = target.answer_to(body, new_salt())
    if isinstance(answer, int):
        return str(answer)
    return "200, output clamped" if answer.completion_tokens <= _CLAMPED_TO else "200, output in full"


def _reset_reply(target: Target) -> str | None:
    try:
        return target.reset()
    except Unsupported:
        return None


def _metric_names(target: Target) -> str:
    exposed = {sample.name for sample in target.metrics().samples}
    read = {name for key in ("queries", "hits", "preemptions") for name in COUNTERS[key]}
    return ", ".join(sorted(exposed & {*read, "vllm:cache_config_info"})) or "none that kvconform reads"


def _recounts_waiting(target: Target) -> str | None:
    """Ask for twice the cache at once, so that requests wait for room."""
    length = target.layout.longest_request
    prompt = length * 2 // 3
    output = length - prompt if target.weightless else min(length - prompt, _LONGEST_OUTPUT_WITH_WEIGHTS)
    count = 2 * target.layout.usable_tokens // prompt + 3
    observed = send_together(target, [probe_body(prompt, index, output) for index in range(count)], count)
    if observed.had_other_traffic or "queries" not in observed.counters:
        return None
    return "yes" if observed.counters["queries"] > count * prompt else "no"
