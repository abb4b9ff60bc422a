"""Skipping decode steps changes no result on real vLLM, or else it is not used. Installs engines."""

from random import Random

import pytest
from msgspec import structs

from kvconform.flags.parsing import parse_flags
from kvconform.measuring.recording import case_record
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.support.directories import FIXTURES
from kvconform.support.yaml_files import read_yaml, yaml_text
from kvconform.weightless.protocol import RunResult
from loads import AGENTS, failures, inline, write_load
from samples import profile_with

BLOCK, LONGEST = 64, 2560
NGRAM = ["--speculative-config", {"method": "ngram", "num_speculative_tokens": 3}]
MTP = ["--speculative-config", {"method": "mtp", "num_speculative_tokens": 2}]
DRAFT = {"method": "eagle3", "model": str(FIXTURES / "models/gptoss-eagle3"), "num_speculative_tokens": 2}
CHUNKED = ["--max-num-batched-tokens=256", "--max-num-seqs=32"]
FAMILIES = {
    "plain": ("qwen30", 60, []),
    "plain-sync": ("qwen30", 60, ["--no-async-scheduling"]),
    "plain-seats": ("qwen30", 600, ["--max-num-seqs=3"]),
    "plain-chunked": ("qwen30", 60, CHUNKED),
    "plain-ngram": ("qwen30", 60, NGRAM),
    "mla": ("deepseek3", 60, []),
    "mla-mtp": ("deepseek3", 60, MTP),
    "sliding-window": ("gptoss", 90, []),
    "sliding-window-sync": ("gptoss", 90, ["--no-async-scheduling"]),
    "sliding-window-chunked": ("gptoss", 80, CHUNKED),
    "sliding-window-eagle": ("gptoss", 130, ["--speculative-config", DRAFT]),
    "mamba": ("qwen3next", 44, []),
    "mamba-sync": ("qwen3next", 44, ["--no-async-scheduling"]),
    "mamba-chunked": ("qwen3next", 44, CHUNKED),
    "mamba-mtp": ("qwen3next", 64, MTP),
    "llama4-scout-text": (None, 240, []),
    "gemma4-e4b-text": (None, 160, []),
    "granite-4.0-h-small": (None, 60, []),
}
"""Each family's model, a number of blocks at which the loads preempt, and its flags."""
SETUPS = {
    "replicas": {},
    "offload": {"offload": {"num_tokens": 16_384}},
    "simple_offload": {"simple_offload": {"num_tokens": 16_384}},
    "nixl": {},
    "ranks": {"dp": 2},
}
PAIRS = [(family, "replicas") for family in FAMILIES]
PAIRS += [(family, "offload") for family in ("plain", "plain-ngram", "sliding-window")]
PAIRS += [(family, "simple_offload") for family in ("plain", "sliding-window")]
PAIRS += [("plain", "nixl"), ("plain", "ranks"), ("sliding-window", "ranks")]
TRAFFIC = [
    {"users": None},
    {"users": 32, "think_s": 0, "routing": "least_loaded"},
    {"users": 20, "think_s": 0.3, "routing": "prefix"},
]


def sessions(seed):
    """Return seeded conversations that continue their replies. Some repeat another from its start."""
    chance, rows = Random(seed), []
    for session in range(32):
        content = session - (session % 8 == 7)
        lengths = Random(f"{seed} {content}")
        time, length = chance.uniform(0, 0.05) + content / 10, lengths.randint(130, 700)
        for _ in range(lengths.randint(1, 3)):
            output = lengths.choice([lengths.randint(1, most) for most in (4, 300, 500, 500)])
            ids = [0 if block < 2 else content + 1 for block in range(-(-length // BLOCK))]
            rows.append((session, time, length, output, ids))
            time, length = time + chance.uniform(0, 3), length + output + lengths.randint(1, 100)
    return inline(*sorted(rows, key=lambda row: row[1]), block_size=BLOCK)


def write_family(folder, family, load, **keys):
    model, blocks, flags = FAMILIES[family]
    engine = {"num_blocks": blocks, "max_model_len": LONGEST, "args": [*flags, "--enable-prefix-caching"]}
    if model == "qwen3next":  # Its blocks are then short enough for a reply to fill two.
        keys["tp"] = 8
    if family.startswith(("plain", "mla", "sliding", "llama", "gemma")):
        engine["block_size"] = BLOCK
    path = write_load(folder, load, model=model or profile_with(folder, family), engine=engine, **keys)
    if not model:
        profile = path.with_name("own.profile.yaml")  # Models need distinct names to get their own files.
        profile.write_text(yaml_text(read_yaml(profile, keep_floats_under="config") | {"name": family[:5]}))
    return path


def compare_both_ways(engine, folder, family, load, **keys):
    """Run seeded loads with and without skipping, and return the results with skipping."""
    paths = []
    for seed in range(len(TRAFFIC)):
        (folder / str(seed)).mkdir()
        load_keys = load | {"replies": "reused"}
        paths.append(write_family(folder / str(seed), family, load_keys, source=sessions(seed), **keys))
    loads, results = list(map(engine.prepared, paths)), []
    with engine.servers.start_simulator(loads[0].case) as target:
        for seed, (prepared, traffic) in enumerate(zip(loads, TRAFFIC, strict=True)):
            evidence = SimulatedEvidence(prepared, target)
            request = structs.replace(evidence.run_request(seed, (), True), reports_cache=True, **traffic)
            stepped, skipped = (
                target.run_as_given(evidence.trace, structs.replace(request, skips_steps=skips), id)
                for skips in (False, True)
            )
            assert (stepped.fault, skipped.fault) == (None, None)
            for field in RunResult.__struct_fields__:
                if field != "skipped_steps":
                    assert getattr(skipped.result, field) == getattr(stepped.result, field), field
            results.append(skipped.result)
    requests = [request for result in results for request in result.requests]
    print(
        f"\n{family}: {[result.skipped_steps for result in results]} steps skipped, "
        f"{sum(request.starts > 1 for request in requests)} requests preempted, "
        f"{sum(bool(request.external_hit) for request in requests)} with an external hit"
    )
    assert all(result.skipped_steps for result in results)
    return requests


@pytest.mark.parametrize(("family", "setup"), PAIRS)
@pytest.mark.parametrize("engine", ["0.22.1", "0.36.0"], indirect=True)
def test_every_result_is_the_same_with_and_without_skipping(engine, tmp_path, family, setup):
    load = {"replicas": 1 if setup == "ranks" else 2} | ({"prefill_replicas": 1} if setup == "nixl" else {})
    requests = compare_both_ways(engine, tmp_path, family, load, **SETUPS[setup])
    assert any(request.hit for request in requests)
    if setup not in ("replicas", "ranks"):
        assert any(request.external_hit for request in requests)
    if setup == "replicas" and family != "plain-seats":
        assert any(request.starts > 1 for request in requests)


@pytest.mark.parametrize("setup", ["offload", "simple_offload"])
@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)  # 0.22.1 exits at a Mamba model's external hit.
def test_every_result_is_the_same_with_mamba_and_a_tier(engine, tmp_path, setup):
    requests = compare_both_ways(engine, tmp_path, "mamba", {"replicas": 2}, **SETUPS[setup])
    assert any(request.external_hit for request in requests)


@pytest.mark.parametrize("engine", ["0.32.0,0.5.7.post1", "0.32.0,0.5.5"], indirect=True)
def test_every_result_is_the_same_with_lmcache(engine, tmp_path):
    connector = "lmcache_in_process" if engine.suite.options.lmcache == "0.5.5" else "lmcache"
    requests = compare_both_ways(engine, tmp_path, "plain", {}, **{connector: {"num_tokens": 32_768}})
    assert any(request.external_hit for request in requests)


@pytest.mark.parametrize(
    ("scheduler", "reason"),
    [
        ("WeightlessScheduler", None),
        ("EvictsInEveryStep", "skipping decode steps changed the"),
        ("TouchesABlockInEveryStep", "skipping decode steps changed the"),
        ("CountsItsDecodeSteps", "did not finish when decode steps were skipped"),
    ],
)
@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
def test_a_release_that_acts_in_every_decode_step_runs_every_step(engine, tmp_path, scheduler, reason):
    """The load's own cache never fills, so only the trial's smaller cache can show the first two faults."""
    source = AGENTS | {"sessions": 24, "reply_tokens": 400}
    prepared = engine.prepared(write_load(tmp_path, {"users": 8, "replies": "reused"}, source=source))
    flags = parse_flags([f"--scheduler-cls=under_load.{scheduler}"], None)
    with engine.servers.start_simulator(prepared.case, flags) as target:
        evidence = SimulatedEvidence(prepared, target)
        evidence.observe()
    notes = [note for note in case_record(evidence).deployment.notes if "ran every decode step" in note]
    assert failures(evidence) == {}
    assert [reason in note for note in notes] == ([True] if reason else [])
    assert bool(evidence.runs[0].result.skipped_steps) == (reason is None)
