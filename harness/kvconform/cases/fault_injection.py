"""Deriving a small fault-injection case for each deployment that has a KV connector.

The load is meant to stress the connector as hard as production can.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from kvconform.cases import keys
from kvconform.cases.case import Case
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.flags.parsing import SPECULATION_FLAG, Flag, last_flag, merge_flags
from kvconform.layout import MAMBA, Layout
from kvconform.load import ALL_FAULTS, Load
from kvconform.models.shape import non_full_attention_kind

# With these sizes, one burst of requests overflows the GPU's cache, and all prompts overflow the CPU tier.
_MAX_MODEL_LEN = 5120
_CACHE_TOKENS = 12_288
_TIER_TOKENS = 32_768
# A running request holds its previous Mamba state, the current one, and one that is saved within a step.
_MAMBA_STATES = 3
_AMPLE_BLOCKS = 2**15


def fault_injection_cases(cases: Iterable[Case]) -> list[Case]:
    """Return a fault-injection case for each distinct deployment with a KV connector.

    Deployments that differ only in their sizes share one, which is named after the first of their cases.
    """
    derived: dict[tuple[Deployment, Load], Case] = {}
    for case in cases:
        own = case.load or Load()
        if case.deployment.connector and not own.hostile:
            deployment = case.deployment.for_each_pool(_shrink_caches)
            is_shared = own.shared_tier and own.replicas + own.prefill_replicas > 1
            load = Load(
                hostile=ALL_FAULTS,
                replicas=2 if is_shared else 1,
                prefill_replicas=min(own.prefill_replicas, 1),
                shared_tier=is_shared,
            )
            derived.setdefault((deployment, load), _derive_case(deployment, case, load))
    return list(derived.values())


def _shrink_caches(deployment: Deployment) -> Deployment:
    """Return the deployment with small caches, one rank, and only the features that fault injection uses.

    The sizes suit full attention alone. Any other layout is first started with ample room, and then resized.
    """
    assert deployment.connector
    memory = Flag(MEMORY_FLAG, (str(_CACHE_TOKENS * deployment.bytes_per_token_per_gpu),))
    needs_layout = is_sized_from_layout(deployment)
    return replace(
        deployment.for_bare_tokens(),
        flags=merge_flags(deployment.flags, [memory]),
        connector=deployment.connector.resized(num_tokens=_TIER_TOKENS * (8 if needs_layout else 1)),
        max_model_len=min(_MAX_MODEL_LEN, deployment.profile.max_model_len),
        num_blocks=_AMPLE_BLOCKS if needs_layout else None,
        cache=None,
        notes=(),
    )


def is_sized_from_layout(deployment: Deployment) -> bool:
    """Return whether only the release knows how many blocks a request needs on this deployment."""
    return bool(
        non_full_attention_kind(deployment.profile.config) or last_flag(deployment.flags, SPECULATION_FLAG)
    )


def sized_for(deployment: Deployment, layout: Layout) -> Deployment:
    """Return a fault-injection deployment whose caches hold as many requests as with full attention."""
    assert deployment.connector
    # Each group may need one more block for a window that starts inside a block, or for speculative tokens.
    blocks_per_request = sum(
        _MAMBA_STATES + group.spare_blocks
        if group.kind == MAMBA and not group.saves_every_state
        else math.ceil((_MAX_MODEL_LEN + layout.speculative_tokens) / group.block_size)
        + 1
        + group.spare_blocks
        for group in layout.groups
    )
    blocks = math.ceil(blocks_per_request * _CACHE_TOKENS / _MAX_MODEL_LEN)
    block_bytes = max(group.bytes_per_block or 0 for group in layout.groups)
    gpus = 1 if deployment.connector.kind.is_sized_for_one_gpu else deployment.engine_gpus
    tier_gib = blocks * block_bytes * gpus * _TIER_TOKENS / _CACHE_TOKENS / 2**30
    return replace(deployment, num_blocks=1 + blocks, connector=deployment.connector.resized(tier_gib))


def _derive_case(deployment: Deployment, case: Case, load: Load) -> Case:
    return replace(
        case,
        id=f"{case.id}-hostile",
        deployment=deployment,
        requests=keys.TraceKeys(over_length="drop"),
        source=keys.GeneratedSource("bursts", {}),
        expect=keys.Expectations(),
        api="completions",
        uses_dp_balancer=False,
        dataset=None,
        scheduler_log=None,
        load=load,
        is_derived=True,
        is_one_at_a_time=False,
        varied_flags=(MEMORY_FLAG, "--num-gpu-blocks-override", "--max-model-len"),
    )
