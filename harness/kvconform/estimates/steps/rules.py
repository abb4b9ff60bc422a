"""Each release's rules for the step-by-step estimate. The list is frozen, so no release is added."""

from dataclasses import dataclass, replace

from kvconform.releases import series_of


@dataclass(frozen=True)
class StepRules:
    """One release's rules for sliding-window attention, Mamba and speculative decoding.

    docs/concepts/cache-models.md says what each rule does to hits.
    """

    releases: tuple[str, ...]
    """The releases whose source was read. The rules change too often to assume them for any other."""

    # Rules for the cache lookup
    draft_layers_drop_a_block: bool = False
    """With draft layers, the last block that was found is not used."""
    mamba_finds_the_dropped_block: bool = False
    """Mamba still looks up the dropped block.

    This is a bug: a hit can reach past the attention layers' KV.
    """
    remembers_junctions: bool = True
    """Where full attention found a longer prefix than the other groups, they cache that point too."""
    retains_the_prompts_end: bool = False
    """Sliding-window and Mamba groups also cache the end of a prompt that fills its last block."""

    # Rules for a scheduler step
    frees_behind_finished_steps: bool = True
    """Blocks are freed only behind finished steps, and not behind all scheduled steps."""
    first_step_has_draft_slots: bool = True
    pads_a_one_token_prefill: bool = False
    """A prefill of one token is padded with speculative tokens, so that it looks like a decode step."""
    counts_output_exactly: bool = False
    """The scheduler counts each step in flight, and takes back speculative tokens past an output's end."""

    # Rules for Mamba
    mamba_waits_for_speculative_tokens: bool = False
    """A Mamba state is freed later, by the number of speculative tokens."""
    mamba_frees_past_gaps: bool = False
    mamba_saves_in_step: bool = False
    mamba_follows_conversations: bool = False
    """The last Mamba state of an output is cached, and the state of two turns back is evicted first."""
    mamba_detaches_checkpoints: bool = False
    """A Mamba state saved within a step gets a block outside the block table, which is freed at once."""


# These come from v1/core/single_type_kv_cache_manager.py, kv_cache_coordinator.py and sched/ in each wheel.
_STEPS_OF_0_35 = StepRules(
    releases=("0.35",),
    retains_the_prompts_end=True,
    pads_a_one_token_prefill=True,
    counts_output_exactly=True,
    mamba_frees_past_gaps=True,
    mamba_saves_in_step=True,
    mamba_follows_conversations=True,
)
STEP_RULES = (
    StepRules(
        releases=("0.22",),
        draft_layers_drop_a_block=True,
        mamba_finds_the_dropped_block=True,
        remembers_junctions=False,
        frees_behind_finished_steps=False,
        first_step_has_draft_slots=False,
        mamba_waits_for_speculative_tokens=True,
    ),
    StepRules(releases=("0.29",), draft_layers_drop_a_block=True),
    _STEPS_OF_0_35,
    replace(_STEPS_OF_0_35, releases=("0.36",), mamba_detaches_checkpoints=True),
)


def step_rules(version: str) -> StepRules | None:
    return next((rules for rules in STEP_RULES if series_of(version) in rules.releases), None)
