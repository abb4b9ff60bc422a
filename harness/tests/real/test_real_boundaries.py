"""The boundary sweep is quiet on a sound release, and each rule fails on a faulty one. Installs engines."""

import json
import shutil

import pytest

from kvconform.boundaries.sweep import sweep_case, sweep_simulator
from kvconform.cases.fault_injection import fault_injection_cases
from kvconform.cases.loading import load_cases
from kvconform.cases.prepared import encode_folder
from kvconform.checks import test_events, test_lmcache
from kvconform.errors import BeyondLimit, CheckFailure
from kvconform.flags.parsing import parse_flags
from kvconform.measuring.served import ServedEvidence
from kvconform.support.directories import FIXTURES
from loads import AGENTS, GROWING, failures, write_load
from test_boundary_sweep import ACCOUNTING, DECODE, ENDS, GPU, KV, TIER, outcomes

NEWEST, WITH_LMCACHE = "0.36.0", "0.32.0,0.5.7.post1"
REGRESSIONS = FIXTURES / "regressions"


def speculation(method, **more):
    return ["--speculative-config", {"method": method, "num_speculative_tokens": 2, **more}]


EAGLE = speculation("eagle3", model=str(FIXTURES / "models/gptoss-eagle3"))
MATCH_UNIT = ["--prefix-match-unit=16"]
FAMILIES = {
    "qwen30": ("qwen30", []),
    "qwen30-ngram": ("qwen30", speculation("ngram")),
    "smollm2": ("smollm2", []),
    "smollm2-ngram": ("smollm2", speculation("ngram")),
    "qwen25vl": ("qwen25vl", []),
    "qwen25vl-ngram": ("qwen25vl", speculation("ngram")),
    "deepseek3": ("deepseek3", []),
    "deepseek3-mtp": ("deepseek3", speculation("mtp")),
    "gptoss": ("gptoss", []),
    "gptoss-eagle3": ("gptoss", EAGLE),
    "qwen3next": ("qwen3next", []),
    "qwen3next-mtp": ("qwen3next", speculation("mtp")),
    "qwen3next-match-unit": ("qwen3next", MATCH_UNIT),
    "qwen3next-match-unit-mtp": ("qwen3next", MATCH_UNIT + speculation("mtp")),
}
OFFLOAD, NIXL = {"offload": {"gib": 64}}, {"load": {"prefill_replicas": 1}}
CONNECTORS = {"none": {}, "offload": OFFLOAD, "simple": {"simple_offload": {"gib": 64}}, "nixl": NIXL}


def write(folder, family, *flags, load=None, **keys):
    model, family_flags = FAMILIES[family] if isinstance(family, str) else family
    args = ["--enable-prefix-caching", "--kv-cache-memory-bytes=8G", *family_flags, *flags]
    engine = {"args": args, "max_model_len": 8192 if model == "smollm2" else 20_000} | keys.pop("engine", {})
    return write_load(folder, load, model=model, engine=engine, **keys)


def fault_flags(fault):
    name = fault if "." in fault else f"at_boundaries.{fault}"
    return parse_flags([f"--scheduler-cls={name}"], None)


def swept(engine, path, fault=None):
    """Sweep a case file's deployment, and return the error of each check that does not pass."""
    case = sweep_case(load_cases([path])[0])
    with engine.servers.start_simulator(case, fault_flags(fault) if fault else ()) as simulator:
        return outcomes(case, sweep_simulator(case, None, simulator))


@pytest.mark.parametrize("connector", CONNECTORS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_the_sweep_finds_only_the_known_bug(engine, tmp_path, family, connector):
    found = swept(engine, write(tmp_path, family, **CONNECTORS[connector]))
    has_the_bug = family.startswith("gptoss") and connector == "nixl"
    assert list(found) == ([KV] if has_the_bug else []), found
    assert all("read missing or foreign KV for 1 tokens" in str(error) for error in found.values())


@pytest.mark.parametrize("family", ["qwen30", "deepseek3-mtp", "gptoss", "qwen3next"])
@pytest.mark.parametrize("engine", [WITH_LMCACHE], indirect=True)
def test_the_sweep_is_quiet_with_lmcache(engine, tmp_path, family):
    lmcache = {"gib": 64, "args": ["--separate-object-groups"] if family == "qwen3next" else []}
    assert swept(engine, write(tmp_path, family, lmcache=lmcache)) == {}


EVERY_WINDOW = ("gptoss", [*EAGLE, "--prefix-cache-retention-interval=None"])
FAULTS = [
    ("MissesWholeBlocks", "qwen3next", {}, GPU, "lower bound"),
    ("MissesBeyondOnePrefillChunk", "gptoss", {}, GPU, "lower bound"),
    ("LosesTwoBlocksAtOneLength", EVERY_WINDOW, {}, GPU, "longer prefix"),
    ("FetchesNothingForWholeBlocks", "qwen30", OFFLOAD, TIER, "lower bound"),
    ("FetchesTwoBlocksLessAtOneLength", EVERY_WINDOW, OFFLOAD, TIER, "as on the GPU"),
    ("FetchesNothingForWholeBlocks", "qwen30", NIXL, DECODE, "decode pool"),
    ("NeverAdmitsTheLongest", "qwen30", {}, ENDS, "every_request_ends"),
    ("SkipsTheCopyOfAPartialBlock", "qwen3next-match-unit", {}, KV, "kv_is_true"),
    ("under_load.ReportsNoHit", "qwen30", {}, ACCOUNTING, "usage_is_true"),
]


@pytest.mark.parametrize(("fault", "family", "keys", "check", "rule"), FAULTS, ids=[row[0] for row in FAULTS])
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_each_rule_fails_on_a_fault(engine, tmp_path, fault, family, keys, check, rule):
    found = swept(engine, write(tmp_path, family, **keys), fault)
    assert isinstance(found.get(check), CheckFailure), found
    assert rule in {kind.partition(":")[0] for kind in found[check].kinds}, found


@pytest.mark.parametrize("fault", [None, "HitsAStaleDraftBlock"])
@pytest.mark.parametrize("window", [None, 2048])
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_the_shadow_kv_follows_a_dflash_draft(engine, tmp_path, window, fault):
    draft = shutil.copytree(REGRESSIONS / "qwen35moe-dflash", tmp_path / "draft") / "config.json"
    if window:
        windowed = {"layer_types": ["sliding_attention"] * 5, "sliding_window": window}
        windowed |= {"use_sliding_window": True, "max_window_layers": 0}
        draft.write_text(json.dumps(json.loads(draft.read_text()) | windowed))
    flags = speculation("dflash", model=str(draft.parent), num_speculative_tokens=7)
    found = swept(engine, write(tmp_path, (str(REGRESSIONS / "qwen35moe.profile.yaml"), flags)), fault)
    assert (KV in found, fault or found) == (bool(fault), fault or {}), found


BUSY = {"source": AGENTS | {"sessions": 30, "prefix_tokens": 700, "turn_tokens": 600, "reply_tokens": 200}}
ROOM, PREEMPTS = "test_a_cache_with_room_hits_under_load", "test_a_preemption_frees_blocks"
SMALL = {"engine": {"num_blocks": 100, "max_model_len": 6000}}
UNDER_LOAD = [
    ("MissesWhileOthersRun", "gptoss", {}, ROOM, "were in the prefix cache"),
    ("MissesWhileOthersRun", "qwen3next", {}, ROOM, "were in the prefix cache"),
    ("FetchesNothingWhileOthersRun", "qwen30", OFFLOAD | SMALL, ROOM, "were in the tier"),
    ("FreesPreemptedBlocksLate", "qwen30", OFFLOAD | SMALL, PREEMPTS, "freed no block"),
]


@pytest.mark.parametrize(("fault", "family", "keys", "check", "cause"), UNDER_LOAD)
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_each_rule_under_load_fails_on_a_fault_alone(engine, tmp_path, fault, family, keys, check, cause):
    prepared = engine.prepared(write(tmp_path, family, load={"users": 12, "think_s": 1}, **BUSY | keys))
    assert failures(engine.simulate(prepared)) == {}
    found = failures(engine.simulate(prepared, f"--scheduler-cls=at_boundaries.{fault}"))
    assert (list(found), cause in found.get(check, "")) == ([check], True), found


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_the_rules_of_events_and_counters_fail_on_an_ordinary_case(engine, tmp_path):
    path = write(tmp_path, "deepseek3-mtp", source=GROWING, kv_events=True, **OFFLOAD)
    prepared = engine.prepared(path)
    case, encoded = prepared.case, encode_folder(prepared.folder, prepared.tokenizer)
    with engine.servers.start(case.deployment, fault_flags("AnnouncesRemovalsEarly")) as ready:
        published = ServedEvidence(prepared, ready()).event_pass()
        with pytest.raises(AssertionError, match="whose removal had been announced"):
            test_events.test_a_removed_block_is_gone(case, prepared.trace, encoded, ready(), published)
    with engine.servers.start(case.deployment, fault_flags("QueriesTheTierForLocalHits")) as ready:
        evidence = ServedEvidence(prepared, ready())
        test_events.test_a_removed_block_is_gone(
            case, prepared.trace, encoded, ready(), evidence.event_pass()
        )
        with pytest.raises(AssertionError, match="but the GPU's cache missed only"):
            test_lmcache.test_a_tier_counts_only_what_the_cache_missed(case, ready(), evidence.observed())


@pytest.mark.parametrize("name", ["tier-boundaries", "capped-offload", "mamba-mtp"])
@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_fault_injection_starts_wherever_the_deployment_does(engine, tmp_path, name):
    flags = speculation("mtp", num_speculative_tokens=7)
    path = (
        write(tmp_path, ("qwen3next", flags), **OFFLOAD)
        if name == "mamba-mtp"
        else REGRESSIONS / f"{name}.yaml"
    )
    (case,) = fault_injection_cases(load_cases([path]))
    evidence = engine.simulate(engine.suite.prepared(case, tmp_path))
    assert (failures(evidence), any(one.external_hit for one in evidence.observations[0].requests)) == (
        {},
        True,
    )


@pytest.mark.parametrize("engine", [NEWEST], indirect=True)
def test_a_layout_that_the_shadow_kv_cannot_follow_skips_and_says_so(engine, tmp_path):
    path = write(tmp_path, "deepseek3", "--decode-context-parallel-size=2", tp=2, source=GROWING, **OFFLOAD)
    assert {name: type(error) for name, error in swept(engine, path).items()} == {KV: BeyondLimit}
    prepared = engine.prepared(path)
    with engine.servers.start(prepared.case.deployment) as ready:
        observed = ServedEvidence(prepared, ready()).observed()
    with pytest.raises(BeyondLimit, match="does not follow context parallelism"):
        test_lmcache.test_loaded_kv_is_the_stored_kv(prepared.case, observed)


@pytest.mark.parametrize("engine", ["0.35.0"], indirect=True)
def test_a_state_that_only_the_worker_places_skips_the_shadow_kv(engine, tmp_path):
    found = swept(engine, write(tmp_path, "qwen3next-match-unit"))
    assert {name: type(error) for name, error in found.items()} == {KV: BeyondLimit}
    assert "does not follow --prefix-match-unit" in str(found[KV])
