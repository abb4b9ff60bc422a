"""Which layouts the estimate is exact for. Any other gets a reason, and never another layout's rules."""

import math

from kvconform.estimates.steps.rules import STEP_RULES, step_rules
from kvconform.estimates.steps.scheduler import GROUP_CLASSES
from kvconform.layout import CHUNKED_ATTENTION, FULL_ATTENTION, MAMBA, SLIDING_WINDOW, Layout

_METHODS = ("ngram", "mtp", "eagle", "eagle3")


def why_not_modelled(layout: Layout, vllm: str) -> str | None:
    """Of vLLM's own cache. A tier's rules tell their own limits."""
    if layout.unknowns and (layout.prefix_caching or layout.tiers):
        return layout.unknowns[0]
    if layout.is_plain or not layout.prefix_caching:
        return None
    if not (rules := step_rules(vllm)):
        known = ", ".join(release for rules in STEP_RULES for release in rules.releases)
        return f"kvconform has rules for windows, Mamba and speculation on vLLM {known}, but not on {vllm}"
    speculation, size = layout.speculation, layout.block_size
    others = [group for group in layout.groups if group.kind != FULL_ATTENTION]
    kinds = {group.kind for group in others}
    drops = speculation is not None and speculation.has_draft_layers and rules.drafts_drop_a_block
    sizes = {group.block_size for group in layout.groups}
    unmodelled = {
        f"groups of the kind {min(kinds - GROUP_CLASSES.keys(), default='')}": kinds - GROUP_CLASSES.keys(),
        "a model without exactly one group of full attention": len(layout.groups) - len(others) != 1,
        "several kinds or sizes of window in one model": len({(one.kind, one.window) for one in others}) > 1,
        "a window of under two tokens": any(one.kind != MAMBA and (one.window or 0) < 2 for one in others),
        "this mix of block sizes": size != math.lcm(*sizes)
        or any(group.block_size != size for group in others)
        or (len(sizes) > 1 and (kinds != {SLIDING_WINDOW} or speculation or not rules.counts_output_exactly)),
        "attention chunks that are no multiple of a block": any(
            one.kind == CHUNKED_ATTENTION and (one.window or 0) % size for one in others
        ),
        f"speculation by {speculation and speculation.method}": speculation
        and speculation.method not in _METHODS,
        "draft layers with chunked attention": drops and CHUNKED_ATTENTION in kinds,
        "a prefill chunk that is this small beside Mamba's block": MAMBA in kinds
        and layout.prefill_chunk < size * (1 + drops),
        "states saved within a step on this release": any(one.saves_in_step for one in others)
        and not rules.mamba_saves_in_step,
    }
    return next((f"kvconform has no rules for {what}" for what, holds in unmodelled.items() if holds), None)
