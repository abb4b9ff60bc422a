"""Decides which layouts the estimate is exact for.

Any other layout gets a reason why there is no estimate. It never gets another layout's rules.
"""

import math

from kvconform.estimates.steps.rules import STEP_RULES, step_rules
from kvconform.estimates.steps.scheduler import GROUP_CLASSES
from kvconform.layout import CHUNKED_ATTENTION, FULL_ATTENTION, MAMBA, SLIDING_WINDOW, Layout

_SPECULATIVE_METHODS = ("ngram", "mtp", "eagle", "eagle3")


def why_not_modelled(layout: Layout, vllm: str) -> str | None:
    """Return why there is no estimate for vLLM's GPU cache with this layout, or None if there is one.

    The model of each KV connector reports its own limits.
    """
    if layout.unknowns and (layout.prefix_caching or layout.tiers):
        return layout.unknowns[0]
    if layout.is_plain_attention or not layout.prefix_caching:
        return None
    if not (rules := step_rules(vllm)):
        known = ", ".join(release for rules in STEP_RULES for release in rules.releases)
        return (
            "kvconform has rules for sliding-window attention, Mamba and speculative decoding "
            f"on vLLM {known}, but not on {vllm}"
        )
    speculation, size = layout.speculation, layout.block_size
    others = [group for group in layout.groups if group.kind != FULL_ATTENTION]
    kinds = {group.kind for group in others}
    drops_a_block = (
        speculation is not None and speculation.has_draft_layers and rules.draft_layers_drop_a_block
    )
    sizes = {group.block_size for group in layout.groups}
    unknown_kinds = kinds - GROUP_CLASSES.keys()
    windows = {(group.kind, group.window) for group in others}
    min_prefill_chunk = 2 * size if drops_a_block else size
    unmodelled = {
        f"KV cache groups of the kind {min(unknown_kinds, default='')}": unknown_kinds,
        "a model without exactly one group of full attention": len(layout.groups) - len(others) != 1,
        "several kinds or sizes of attention window in one model": len(windows) > 1,
        "an attention window of under two tokens": any(
            group.kind != MAMBA and (group.window or 0) < 2 for group in others
        ),
        "this mix of block sizes": size != math.lcm(*sizes)
        or any(group.block_size != size for group in others)
        or (len(sizes) > 1 and (kinds != {SLIDING_WINDOW} or speculation or not rules.counts_output_exactly)),
        "chunked attention whose chunk is not a multiple of the block size": any(
            group.kind == CHUNKED_ATTENTION and (group.window or 0) % size for group in others
        ),
        f"speculative decoding by {speculation and speculation.method}": speculation
        and speculation.method not in _SPECULATIVE_METHODS,
        "draft layers with chunked attention": drops_a_block and CHUNKED_ATTENTION in kinds,
        "a prefill chunk that is this small compared with Mamba's block size": MAMBA in kinds
        and layout.prefill_chunk < min_prefill_chunk,
        "Mamba states saved within a step on this release": any(group.saves_in_step for group in others)
        and not rules.mamba_saves_in_step,
    }
    return next(
        (f"kvconform has no rules for {feature}" for feature, applies in unmodelled.items() if applies), None
    )
