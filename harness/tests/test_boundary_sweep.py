"""The boundary sweep sends the lengths that a layout makes special, and each of its checks can fail."""

import inspect
import json
from contextlib import nullcontext
from functools import partial
from unittest import mock

import msgspec
import pytest

from kvconform.boundaries import rules
from kvconform.boundaries.failures import require_rules, save_trial, smallest_trial
from kvconform.boundaries.lengths import boundary_lengths
from kvconform.boundaries.shared import sweep_key
from kvconform.boundaries.sweep import BoundarySweep, TrialResult, sweep_case, sweep_simulator
from kvconform.boundaries.trials import CachePath, Role, trace_of, trials_for
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.fault_injection import fault_injection_cases, sized_for
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.checks import test_boundaries as checks
from kvconform.connectors.base import CONNECTOR_KINDS, ConnectorConfig
from kvconform.connectors.tier_settings import with_tier_settings
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.engines.simulator import SimulatedRun
from kvconform.errors import CheckFailure, Unsupported
from kvconform.estimates.ideal import ideal_hits
from kvconform.layout import Layout, TierLayout
from kvconform.measuring.observation import Observation
from kvconform.records.changes import check_changes
from kvconform.records.record import CheckRecord, RunRecord
from kvconform.weightless.protocol import KvCacheGroup, RequestResult, RunResult, Speculation
from kvconform.weightless.sequences import Sequence, _advance
from loads import failures, write_load
from records import run_record
from samples import CHECKOUT
from toy_core import ToySimulator, toy_load, toy_target

GPU, TIER = "test_the_gpu_cache_hits_at_every_boundary", "test_the_tier_hits_at_every_boundary"
ENDS, KV = "test_requests_end_at_every_boundary", "test_kv_stays_true_at_every_boundary"
ACCOUNTING = "test_accounting_is_true_at_every_boundary"
DECODE = "test_the_decode_pool_gets_each_prompt_at_every_boundary"
FAULTS = {
    "misses whole blocks": (GPU, "at 32 tokens (2 blocks of 16), through the GPU's cache: a repeat of the"),
    "tier misses long prompts": (TIER, "through the CPU tier: a repeat of the prompt reused 0 tokens"),
    "crashes at one length": (ENDS, "vLLM died"),
    "foreign kv": (KV, "missing or foreign KV"),
    "recounts": (ACCOUNTING, "over the whole boundary sweep: vllm:prefix_cache_queries_total grew by"),
    "leaks": (ACCOUNTING, "KV cache blocks leaked"),
}
CAUGHT_AT_BOUNDARIES = {check for check, _ in FAULTS.values()} | {DECODE}
FULL, MAMBA = KvCacheGroup("full_attention", 64), KvCacheGroup("mamba", 64)
MTP = Speculation("mtp", 3, 1, has_draft_layers=True)


def layout_of(*groups, **changes):
    return Layout(
        **{"groups": groups, "block_size": 64, "num_blocks": 9999, "max_model_len": 30_000} | changes
    )


def outcomes(case, sweep, shrink=lambda *_: None):
    """Run the sweep's checks that apply to a case, and return the error of each that does not pass."""
    fixtures = {"kv_boundaries": sweep, "kv_require": partial(require_rules, case, sweep, shrink)}
    found = {}
    for name, check in vars(checks).items():
        marks = [mark for mark in getattr(check, "pytestmark", ()) if mark.name == "applies_to"]
        try:
            if name.startswith("test_") and all(mark.args[0](case) for mark in marks):
                check(*(fixtures[one] for one in inspect.signature(check).parameters))
        except (CheckFailure, Unsupported) as error:
            found[name] = error
    return found


@pytest.fixture
def case(tmp_path):
    return sweep_case(load_cases([write_load(tmp_path, None, offload={"gib": 8})])[0])


def toy(case, *faults):
    served = resolve_deployment(case.deployment, ExtraFlags())
    return toy_target(served, case.load, has_tier=True, max_model_len=400, faults=faults)


def test_a_sound_engine_passes_through_each_path(case):
    sweep = sweep_simulator(case, None, toy(case))
    assert ({result.trial.path for result in sweep.results}, outcomes(case, sweep)) == (set(CachePath), {})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_check_alone(case, fault):
    found = outcomes(case, sweep_simulator(case, None, toy(case, fault)))
    check, cause = FAULTS[fault]
    assert [name for name, error in found.items() if isinstance(error, CheckFailure)] == [check]
    assert cause in str(found[check])


def test_the_trials_after_a_crash_still_run_and_those_that_never_ran_are_no_pass(case):
    once = sweep_simulator(case, None, toy(case, "crashes at one length", "tier misses long prompts"))
    assert (len(once.runs) > 1, isinstance(outcomes(case, once)[TIER], CheckFailure)) == (True, True)
    always = sweep_simulator(case, None, toy(case, "mute"))
    assert "could be sent" in str(outcomes(case, always)[KV])


def test_a_hang_fails_without_blaming_a_length(case):
    def hang(_, trace, request, on_progress):
        return SimulatedRun(request, RunResult(stall="one step took over 9 s"), has_hung=True)

    with mock.patch.object(ToySimulator, "run_as_given", hang):
        found = outcomes(case, sweep_simulator(case, None, toy(case)))
    (failure,) = [str(error) for error in found.values() if isinstance(error, CheckFailure)]
    assert ("over the whole boundary sweep" in failure, "one step took over 9 s" in failure) == (True, True)
    assert isinstance(found[GPU], Unsupported)


def test_every_trial_up_to_a_long_maximum_is_saved_as_a_case_file_that_opens(tmp_path):
    model = str(CHECKOUT / "fixtures/regressions/deepseek4.profile.yaml")
    case = sweep_case(load_cases([write_load(tmp_path, None, model=model)])[0])
    layout = layout_of(FULL, max_model_len=2**18)
    for trial in trials_for(layout, layout.longest_request)[-2:]:
        (saved,) = load_cases([save_trial(trial, case, toy(case), tmp_path)])
        trace = load_workload(saved, TraceAccess((), False)).trace
        assert trace.input_lengths.tolist() == [request.length for request in trial.requests]


def test_a_failure_shrinks_to_two_requests_that_fail_as_a_case_file(case, tmp_path):
    simulator = toy(case, "misses whole blocks")
    sweep, saved = sweep_simulator(case, None, simulator), []

    def shrink(finding, rule):
        trial = smallest_trial(finding, rule, sweep, partial(sweep_simulator, case, None, simulator))
        saved.append(save_trial(trial, case, simulator, tmp_path))
        return trial, saved[0]

    message = str(outcomes(case, sweep, shrink)[GPU])
    assert "Send a prompt of 30 tokens, then send it with 18 more tokens.\nSmallest case" in message
    assert list(failures(toy_load(saved[0], faults=("misses whole blocks",)))) == [
        "test_a_cache_with_room_hits_under_load"
    ]


def test_the_lengths_lie_on_and_beside_every_unit():
    window, small = (
        KvCacheGroup("sliding_window", 64, window=1000),
        KvCacheGroup("sliding_window", 8, window=8),
    )
    tier = TierLayout("lmcache", "0.5.7", 320, None)
    layout = layout_of(FULL, window, small, tiers=(tier,), match_unit=4, speculation=MTP, prefill_chunk=5000)
    lengths = {boundary.tokens for boundary in boundary_lengths(layout, 30_000)}
    for position in (64, 128, 192, 320, 640, 1000, 128 + 8, 128 + 4, 5000, 10_000):
        assert {position - 1, position, position + 1} <= lengths
    assert {128 - 3, 128 + 3, 128 + 4} <= lengths
    totals = {one.length + one.output for trial in trials_for(layout, 30_000) for one in trial.requests}
    assert max(totals) == 30_000


def synthetic(layout, hit_of, decode_hit_of=None):
    """Return a sweep in which each request gets `hit_of(trial, request, its ideal hit)`."""
    results = []
    for trial in trials_for(layout, layout.longest_request):
        trace = trace_of([trial], layout.block_size)
        ideals = ideal_hits(trace, 1).clip(max=trace.input_lengths - 1).tolist()
        prefilled, decoded = [], []
        for index, (request, ideal) in enumerate(zip(trial.requests, ideals, strict=True)):
            hit = hit_of(trial, request, ideal // layout.block_size * layout.block_size)
            result = partial(RequestResult, index=index, engine=0, sent_s=index, prompt_tokens=request.length)
            prefilled.append(
                result(reported_hit=hit, external_hit=hit if trial.path is CachePath.TIER else 0)
            )
            decoded += [result(hit=decode_hit_of(request))] if decode_hit_of else []
        observed = Observation(
            layout=layout,
            requests=decoded or prefilled,
            prefill_requests=prefilled if decoded else [],
            engines=[],
            per_request=[],
        )
        results.append(TrialResult(trial, observed))
    return BoundarySweep(layout, results, [])


def kinds(sweep, rule):
    return {finding.kind.partition(":")[0] for finding in rule(sweep)}


@pytest.mark.parametrize(("speculation", "expected"), [(None, {"lower bound"}), (MTP, set())])
def test_only_draft_layers_may_cost_a_block(speculation, expected):
    sweep = synthetic(layout_of(FULL, MAMBA, speculation=speculation), lambda *hit: max(hit[2] - 64, 0))
    assert kinds(sweep, rules.hits_through(CachePath.GPU)) == expected


@pytest.mark.parametrize(("groups", "expected"), [([FULL], {"lower bound"}), ([FULL, MAMBA], set())])
def test_only_mamba_may_miss_a_shared_prefix_the_second_time(groups, expected):
    sweep = synthetic(
        layout_of(*groups), lambda _, request, ideal: 0 if request.ending_number == 2 else ideal
    )
    assert kinds(sweep, rules.hits_through(CachePath.GPU)) == expected


def test_a_request_that_had_no_room_is_not_judged():
    layout = layout_of(FULL, MAMBA, num_blocks=150, max_model_len=9000)
    sweep = synthetic(layout, lambda _, request, ideal: 0 if request.length > 5000 else ideal)
    assert kinds(sweep, rules.hits_through(CachePath.GPU)) == set()


def test_the_relations_catch_what_the_lower_bound_allows():
    """An extension may hit its whole prefix, although its bound is two blocks less with draft layers."""

    def shorter_by_two_blocks(is_affected):
        return lambda trial, request, ideal: (
            max(ideal - 128, 0)
            if request.role is Role.EXTENSION and request.prefix % 64 == 0 and is_affected(trial)
            else ideal
        )

    layout = layout_of(FULL, MAMBA, speculation=MTP, tiers=(TierLayout("offload", "0.36.0", 64, 10**6),))
    sweep = synthetic(layout, shorter_by_two_blocks(lambda trial: trial.path is CachePath.TIER))
    assert kinds(sweep, rules.hits_through(CachePath.TIER)) == {"as on the GPU"}

    def uneven(trial, request, ideal):
        # A prefix that ends one token before a block gets that block too, as with a played-back reply.
        extra = 64 if request.role is Role.EXTENSION and request.prefix % 64 == 63 else 0
        return shorter_by_two_blocks(lambda _: True)(trial, request, ideal) + extra

    assert kinds(synthetic(layout, uneven), rules.hits_through(CachePath.GPU)) == {"longer prefix"}


@pytest.mark.parametrize(("lost", "fails"), [(1, False), (65, True)])
def test_the_decode_pool_must_get_every_whole_block(case, lost, fails):
    sweep = synthetic(layout_of(FULL), lambda *hit: hit[2], lambda request: max(request.length - lost, 0))
    assert bool(list(rules.the_decode_pool_gets_each_prompt(sweep))) == fails
    with pytest.raises(CheckFailure, match="the prefill pool had computed") if fails else nullcontext():
        getattr(checks, DECODE)(partial(require_rules, case, sweep, lambda *_: None))


def test_a_tier_that_may_skip_prompts_is_a_skip_that_names_the_setting(case):
    tier = TierLayout("offload", "0.36.0", 64, 10**6, selective_setting="store_threshold")
    sweep = synthetic(layout_of(FULL, tiers=(tier,)), lambda *hit: hit[2])
    with pytest.raises(Unsupported, match="with store_threshold, the tier need not"):
        getattr(checks, TIER)(sweep, None)


@pytest.mark.parametrize(
    ("config", "args", "env", "expected"),
    [
        ({"kv_role": "kv_both", "kv_connector_extra_config": {"store_threshold": 1}}, (), (), (None, False)),
        ({"kv_connector_extra_config": {"lazy_offload": True}}, (), (), ("lazy_offload", False)),
        ({"kv_connector_extra_config": {"lmcache.mp.lazy_offload": "true"}}, (), (), ("lazy_offload", False)),
        ({"kv_connector_extra_config": {"eviction_policy": "arc"}}, (), (), (None, True)),
        ({"kv_connector": "NixlConnector", "kv_role": "kv_producer"}, (), (), (None, False)),
        ({"kv_role": "kv_consumer"}, (), (), ("kv_role", False)),
        ({}, ("--eviction-trigger-watermark=0.95",), (), (None, True)),
        ({}, (), (("LMCACHE_MIN_RETRIEVE_TOKENS", "1024"),), ("min_retrieve_tokens", False)),
    ],
)
def test_the_settings_that_excuse_a_tiers_miss_are_found(config, args, env, expected):
    connector = ConnectorConfig(CONNECTOR_KINDS["lmcache"], args=args, transfer_config=json.dumps(config))
    tier = with_tier_settings(TierLayout("lmcache", "0.5.7", 256, 100), connector, env)
    assert (tier.selective_setting, tier.evicts_by_other_rule) == expected


def test_cases_share_a_sweep_unless_their_caches_differ(tmp_path):
    write_load(tmp_path, None, "a")
    write_load(tmp_path, {"users": 4, "replicas": 3}, "b", dp=2, seed=5)
    write_load(tmp_path, None, "c", engine={"block_size": 32})
    first, second, third = map(sweep_key, load_cases([tmp_path / "cases"]))
    assert (first == second, first == third) == (True, False)


@pytest.mark.parametrize(("new_kinds", "blocks"), [(["a"], []), (["a", "b"], []), (["a", "c"], [True])])
def test_a_failure_on_both_sides_does_not_hide_a_new_kind_of_failure(new_kinds, blocks):
    def record(failure_kinds):
        check = CheckRecord(GPU, "case", "failed", "", True, True, failure_kinds=tuple(failure_kinds))
        return msgspec.structs.replace(msgspec.convert(run_record(), RunRecord), checks=[check])

    assert [change.blocks for change in check_changes(record(["a", "b"]), record(new_kinds))] == blocks


def test_fault_injection_gets_room_for_every_state_and_speculative_token(tmp_path):
    path = write_load(tmp_path, None, model="qwen3next", offload={"gib": 8})
    (derived,) = fault_injection_cases(load_cases([path]))
    state = KvCacheGroup("mamba", 1664, bytes_per_block=2**25, spare_blocks=7)
    layout = layout_of(
        KvCacheGroup("full_attention", 1664), state, state, state, block_size=1664, speculation=MTP
    )
    sized = sized_for(derived.deployment, layout)
    blocks_of_one_request = 4 + 3 * (2 + 7)
    assert 2 * blocks_of_one_request < sized.num_blocks < 3 * blocks_of_one_request
    assert sized.tier_bytes > 2 * sized.num_blocks * 2**25


@pytest.mark.parametrize(("has_just_started", "output"), [(True, 1), (False, 3)])
def test_the_worker_accepts_no_draft_of_a_request_that_has_made_none(has_just_started, output):
    sequence = Sequence("0", [1] * 10, 20, [[1]], 9, 10, has_just_started)
    assert _advance(sequence, 5, 4, None).output == output
