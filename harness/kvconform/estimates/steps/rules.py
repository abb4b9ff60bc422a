"""Each release's rules for the step-by-step estimate. The list is frozen, and gains no release."""

from dataclasses import dataclass, replace

from kvconform.releases import series_of


@dataclass(frozen=True)
class StepRules:
    """For windows, Mamba and speculation. docs/concepts/cache-models.md tells what each rule does to hits."""

    releases: tuple[str, ...]
    """Those whose source was read. These rules change too often to lend them to a neighbour."""

    # A lookup
    drafts_drop_a_block: bool = False
    """With draft layers, the last block that was found is not used."""
    mamba_finds_the_dropped_block: bool = False
    """A bug: Mamba still looks at that block, so a hit can reach past the attention layers' KV."""
    remembers_junctions: bool = True
    """Where full attention found more than the other groups, they cache that point too."""
    retains_the_prompts_end: bool = False
    """They also cache the end of a prompt that fills its last block."""

    # A step
    frees_behind_finished_steps: bool = True
    """Otherwise, behind all the steps that were scheduled."""
    first_step_has_draft_slots: bool = True
    pads_a_one_token_prefill: bool = False
    """With drafts, so that it looks like a decode step."""
    counts_output_exactly: bool = False
    """The scheduler counts each step in flight, and takes back the drafts past an output's end."""

    # Mamba
    mamba_waits_for_drafts: bool = False
    """It frees a state later by as many tokens as there are drafts."""
    mamba_frees_past_gaps: bool = False
    mamba_saves_in_step: bool = False
    mamba_follows_conversations: bool = False
    """It caches the last state that an output completed, and evicts first that of two turns back."""
    mamba_detaches_checkpoints: bool = False
    """A state that is saved within a step has a block outside the request's table, which is free at once."""


# Read from v1/core/single_type_kv_cache_manager.py, kv_cache_coordinator.py and sched/ in each wheel.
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
        drafts_drop_a_block=True,
        mamba_finds_the_dropped_block=True,
        remembers_junctions=False,
        frees_behind_finished_steps=False,
        first_step_has_draft_slots=False,
        mamba_waits_for_drafts=True,
    ),
    StepRules(releases=("0.29",), drafts_drop_a_block=True),
    _STEPS_OF_0_35,
    replace(_STEPS_OF_0_35, releases=("0.36",), mamba_detaches_checkpoints=True),
)


def step_rules(version: str) -> StepRules | None:
    return next((rules for rules in STEP_RULES if series_of(version) in rules.releases), None)
