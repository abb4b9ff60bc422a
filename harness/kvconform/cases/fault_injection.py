"""Deriving a small fault-injection case for each deployment that has a KV connector.

The load is meant to stress the connector as hard as production can.
"""

from collections.abc import Iterable
from dataclasses import replace

from kvconform.cases import keys
from kvconform.cases.case import Case
from kvconform.deployments.capacity import spare_tokens
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.flags.parsing import Flag, merge_flags
from kvconform.load import ALL_FAULTS, Load

# With these sizes, one burst of requests overflows the GPU's cache, and all prompts overflow the CPU tier.
_MAX_MODEL_LEN = 5120
_CACHE_TOKENS = 12_288
_TIER_TOKENS = 32_768


def fault_injection_cases(cases: Iterable[Case]) -> list[Case]:
    """Return a fault-injection case for each distinct deployment with a KV connector.

    Deployments that differ only in their sizes share one, which is named after the first of their cases.
    """
    derived: dict[tuple[Deployment, int], Case] = {}
    for case in cases:
        load = case.load or Load()
        if case.deployment.connector and not load.hostile:
            deployment = _shrink_caches(case.deployment)
            prefill_replicas = min(load.prefill_replicas, 1)
            derived.setdefault(
                (deployment, prefill_replicas),
                _derive_case(deployment, case, Load(hostile=ALL_FAULTS, prefill_replicas=prefill_replicas)),
            )
    return list(derived.values())


def _shrink_caches(deployment: Deployment) -> Deployment:
    """Return the deployment with small caches, one rank, and only the features that fault injection uses."""
    assert deployment.connector
    spare = spare_tokens(deployment)
    memory = Flag(MEMORY_FLAG, (str((_CACHE_TOKENS + spare) * deployment.bytes_per_token_per_gpu),))
    return replace(
        deployment,
        flags=merge_flags(deployment.flags, [memory]),
        connector=deployment.connector.resized(num_tokens=_TIER_TOKENS + 2 * spare),
        max_model_len=min(_MAX_MODEL_LEN, deployment.profile.max_model_len),
        num_blocks=None,
        cache=None,
        dp=1,
        uses_chat=False,
        chat_template=None,
        publishes_events=False,
        takes_images=False,
        reserved_for=None,
        notes=(),
    )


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
        varied_flags=(MEMORY_FLAG, "--num-gpu-blocks-override", "--max-model-len"),
    )
