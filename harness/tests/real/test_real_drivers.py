"""Each fault in real vLLM fails the same invariants on a server and in the simulator. Installs engines."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from kvconform.flags.parsing import parse_flags
from kvconform.measuring.passes import observe_idle
from kvconform.measuring.served import ServedEvidence
from loads import GROWING, TAKING_TURNS, violated, write_load

FAULTS = {
    "WeightlessScheduler": set(),
    "DropsHalfOfEachPrompt": {
        "prompts_arrive_whole",
        "usage_is_true",
        "counters_add_up",
        "cached_prefixes_hit",
    },
    "FindsNothing": {"cached_prefixes_hit"},
    "DiesAfterItsFirstHit": {"cached_prefixes_hit"},
    "ClaimsOneBlockMore": {"no_hit_exceeds_what_was_computed", "cached_prefixes_hit", "kv_is_true"},
    "ReportsNoHit": {"usage_is_true", "counters_add_up", "cached_prefixes_hit"},
    "KeepsOneBlock": {"idle_engines_hold_no_block"},
}
TIER_FAULTS = {
    "WeightlessScheduler": set(),
    "CountsExternalAsLocal": {"counters_add_up"},
    "FetchesOtherChunks": {"kv_is_true"},
}
ROWS = [
    *(pytest.param(fault, False, expected, id=fault) for fault, expected in FAULTS.items()),
    *(pytest.param(fault, True, expected, id=f"{fault}-tier") for fault, expected in TIER_FAULTS.items()),
]


def served(engine, prepared, flag):
    with engine.servers.start(prepared.case.deployment, parse_flags([flag], None)) as ready:
        observed, idle = ServedEvidence(prepared, ready()).sequential_pass(), observe_idle(ready())
    return replace(
        observed, engines=[changed(observed.engines[0], idle_cache_usage=idle.engines[0].idle_cache_usage)]
    )


@pytest.mark.parametrize(("fault", "has_tier", "expected"), ROWS)
@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_a_fault_fails_the_same_invariants_on_both_drivers(engine, tmp_path, fault, has_tier, expected):
    keys = {
        "source": TAKING_TURNS if has_tier else GROWING,
        "engine": {"block_size": 16, "num_blocks": 40, "max_model_len": 624},
        **({"offload": {"num_tokens": 9000}} if has_tier else {}),
    }
    prepared = engine.prepared(write_load(tmp_path, None, model="smollm2", **keys))
    flag = f"--scheduler-cls=under_load.{fault}"
    for observed in (served(engine, prepared, flag), engine.alone(prepared, flag).observations[0]):
        assert violated(observed).keys() == expected, (observed.run_name, violated(observed))
        assert any(request.external_hit for request in observed.requests) == has_tier
