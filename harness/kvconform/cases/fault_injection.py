"""For each deployment with a tier, a small load that is as hard on that tier as production can be."""

from collections.abc import Iterable
from dataclasses import replace

from kvconform.cases import keys
from kvconform.cases.case import Case
from kvconform.deployments.capacity import spare_tokens
from kvconform.deployments.deployment import MEMORY_FLAG, Deployment
from kvconform.flags.parsing import Flag, merged
from kvconform.load import ALL_HOSTILE, Load

# A burst does not fit the cache, and the documents do not fit the tier.
_LENGTH, _CACHE_TOKENS, _TIER_TOKENS = 5120, 12_288, 32_768


def hostile_cases(cases: Iterable[Case]) -> list[Case]:
    """One for each that differs in more than its sizes. It is named after the first such case."""
    found: dict[tuple[Deployment, int], Case] = {}
    for case in cases:
        tier, load = case.deployment.tier, case.load or Load()
        if tier and not load.hostile:
            deployment, prefill = _small(case.deployment), min(load.prefill_replicas, 1)
            found.setdefault(
                (deployment, prefill),
                _against(deployment, case, Load(hostile=ALL_HOSTILE, prefill_replicas=prefill)),
            )
    return list(found.values())


def _small(deployment: Deployment) -> Deployment:
    assert deployment.tier
    spare = spare_tokens(deployment)
    memory = Flag(MEMORY_FLAG, (str((_CACHE_TOKENS + spare) * deployment.bytes_per_token_on_a_gpu),))
    return replace(
        deployment,
        flags=merged(deployment.flags, [memory]),
        tier=deployment.tier.resized(num_tokens=_TIER_TOKENS + 2 * spare),
        max_model_len=min(_LENGTH, deployment.profile.max_model_len),
        num_blocks=None,
        cache=None,
        dp=1,
        chats=False,
        chat_template=None,
        publishes_events=False,
        takes_images=False,
        reserved_for=None,
        notes=(),
    )


def _against(deployment: Deployment, case: Case, load: Load) -> Case:
    return replace(
        case,
        id=f"{case.id}-hostile",
        deployment=deployment,
        requests=keys.TraceKeys(over_length="drop"),
        source=keys.GeneratedSource("bursts", {}),
        expect=keys.Expectations(),
        api="completions",
        is_balanced=False,
        dataset=None,
        scheduler_log=None,
        load=load,
        is_derived=True,
        varied_flags=(MEMORY_FLAG, "--num-gpu-blocks-override", "--max-model-len"),
    )
