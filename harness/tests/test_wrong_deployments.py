"""Each wrong adapter, image, event or lock is caught by the check that should catch it, and by no other."""

import inspect
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from kvconform.cases.keys import Expectations
from kvconform.cases.loading import load_cases
from kvconform.checks import test_events as event_checks
from kvconform.checks import test_isolation as isolation_checks
from kvconform.checks import test_leaks as leak_checks
from kvconform.checks import test_lmcache as tier_checks
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.engines.events.wire import BlockRemoved, BlockStored, UnknownWireFormat, decode_batch
from kvconform.errors import EngineError, SetupFailure, Unsupported
from kvconform.layout import MAMBA, SLIDING_WINDOW, Layout, full_attention_groups
from kvconform.measuring.event_mirror import EventMirror
from kvconform.measuring.events import observe_removals, observe_wire_format, send_and_listen
from kvconform.measuring.passes import send_sequentially
from kvconform.releases import ONCE_FOR_ALL_COPIES, ONCE_FOR_EACH_COPY
from kvconform.support.directories import BUILT_IN_CASES
from kvconform.weightless.protocol import KvCacheGroup
from samples import check_names, trace_of
from toy_target import ToyTarget

SAME = {"test_the_same_adapter_hits", "test_the_same_image_hits"}
RELOADED, SALTS = "test_a_reloaded_adapter_starts_cold", "test_salts_isolate_in_every_cache"
OF_ADAPTERS_AND_IMAGES = {
    "test_adapters_share_nothing",
    RELOADED,
    "test_a_salt_is_not_an_adapter",
    "test_different_images_share_nothing",
}
ISOLATION_FAULTS = {
    "ignores adapters": {"test_adapters_share_nothing", RELOADED},
    "ignores the weights": {RELOADED},
    "mixes salts and adapters": {"test_a_salt_is_not_an_adapter"},
    "ignores images": {"test_different_images_share_nothing"},
    "ignores salts": {SALTS},
    "keeps only plain text": SAME | {f"control of {name}" for name in OF_ADAPTERS_AND_IMAGES},
    "serves logprobs": {"test_prompt_logprobs_reuse_nothing"},
}
RESET, PREDICTS = "test_a_full_reset_empties_the_cpu_tier", "test_events_predict_each_hit"
REMOVED = "test_a_removed_block_is_gone"
EVENT_FAULTS = {
    "silent evictions": {PREDICTS},
    "second copies": set(),
    "early removals": {PREDICTS, REMOVED},
    "one removal for two copies": {PREDICTS},
    "silent tier": {"test_a_tier_announces_its_blocks"},
    "unknown parents": {PREDICTS, "test_event_parents_were_announced"},
    "shifted tokens": {PREDICTS, "test_event_tokens_are_the_requests"},
}
COUNTS = tier_checks.test_a_tier_counts_only_what_the_cache_missed
LEAKS = {
    "test_finished_requests_leave_no_lock",
    "test_aborted_requests_leave_no_lock",
    "test_aborts_in_the_queue_leave_no_lock",
}
CAUGHT = LEAKS.union(*ISOLATION_FAULTS.values(), *EVENT_FAULTS.values(), [RESET, COUNTS.__name__]) & set(
    check_names()
)


@pytest.fixture(scope="module")
def case():
    return replace(load_cases([BUILT_IN_CASES / "qwen25vl/offload.yaml"])[0], concurrency=2)


def failing(module, **fixtures):
    failed = set()
    for name, check in vars(module).items():
        try:
            if name.startswith("test_"):
                check(*(fixtures[fixture] for fixture in inspect.signature(check).parameters))
        except AssertionError:
            failed.add(name)
        except SetupFailure:
            failed.add(f"control of {name}")
        except Unsupported:
            failed.add(f"skip of {name}")
    return failed


def short_chat(case):
    """Return a chat case whose first request is too short to be cached, so the salt check builds a prompt."""
    return SimpleNamespace(case=replace(case, api="chat"), trace=trace_of(16, (1, "")))


@pytest.mark.parametrize("cache", ["local", "tier"])
@pytest.mark.parametrize("fault", [None, *ISOLATION_FAULTS])
def test_wrong_sharing_is_caught_in_either_cache(case, cache, fault):
    failed = failing(
        isolation_checks, kv_prepared=short_chat(case), kv_case=case, kv_target=ToyTarget((cache, fault))
    )
    if (cache, fault) == ("tier", "ignores salts"):  # The other checks rely on a new salt to start cold.
        assert SALTS in failed
    else:
        assert failed == ISOLATION_FAULTS.get(fault, set())


@pytest.mark.parametrize("cache", ["local", "tier"])
@pytest.mark.parametrize("api", ["completions", "chat"])
def test_a_dead_cache_neither_passes_a_check_of_isolation_nor_is_blamed_for_a_leak(case, cache, api):
    failed = failing(
        isolation_checks,
        kv_prepared=short_chat(case),
        kv_case=replace(case, api=api),
        kv_target=ToyTarget((cache, "keeps nothing")),
    )
    every = {name for name in vars(isolation_checks) if name.startswith("test_")}
    assert failed == SAME | {f"skip of {name}" for name in every - SAME}


def test_a_tier_that_survives_a_full_reset_is_caught(case):
    target = ToyTarget(("tier", "survives a reset"))
    assert failing(isolation_checks, kv_prepared=short_chat(case), kv_case=case, kv_target=target) == {RESET}


def test_a_miss_that_only_the_tier_counts_is_caught(case):
    case = replace(case, asks_for_logprobs=True)
    clean_pass = send_sequentially(ToyTarget(), [{"prompt": [1] * 40}] * 2)
    COUNTS(case, ToyTarget(), clean_pass)
    COUNTS(replace(case, asks_for_logprobs=False), ToyTarget(("tier", "counts logprobs")), clean_pass)
    with pytest.raises(
        AssertionError,
        match=r"external_prefix_cache_queries_total grew by \d+ tokens, but the GPU's cache missed",
    ):
        COUNTS(case, ToyTarget(("tier", "counts logprobs")), clean_pass)


def test_a_tier_that_counts_local_hits_as_queries_is_caught_on_any_case(case):
    target = ToyTarget(("tier", "counts every token"))
    observed = send_sequentially(target, [{"prompt": [1] * 40}] * 2)
    with pytest.raises(AssertionError, match="grew by 80 tokens, but the GPU's cache missed only 48"):
        COUNTS(replace(case, asks_for_logprobs=False), target, observed)


PROMPTS = [[document * 1000 + at for at in range(200)] for document in (1, 1, 2, 3, 4, 1, 4)]


@pytest.mark.parametrize(
    ("fault", "version", "expected"),
    [
        *((fault, "0.36.0", EVENT_FAULTS.get(fault, set())) for fault in (None, *EVENT_FAULTS)),
        # A release that kvconform does not know may follow either rule, but must follow one.
        ("one removal for two copies", "9.0", set()),
        ("silent evictions", "9.0", {PREDICTS}),
    ],
)
def test_wrong_events_are_caught(case, fault, version, expected):
    target = ToyTarget(("events", fault))
    target.version = version
    assert failing_event_checks(case, target) == expected


def test_with_final_removals_the_removal_of_one_of_two_copies_counts(case):
    case = replace(case, expect=Expectations(final_removals=True))
    assert failing_event_checks(case, ToyTarget(("events", "second copies"))) == {REMOVED}


def failing_event_checks(case, target):
    return failing(
        event_checks,
        kv_case=case,
        kv_target=target,
        kv_trace=trace_of(16, *[(200, "") for _ in PROMPTS]),
        kv_encoded=list(map(np.array, PROMPTS)),
        kv_published=send_and_listen(target, [{"prompt": prompt} for prompt in PROMPTS]),
    )


@pytest.mark.parametrize(
    ("fault", "behaviour"),
    [
        ("recomputes the last block", ONCE_FOR_EACH_COPY),
        ("removes both copies at once", ONCE_FOR_ALL_COPIES),
        (None, "a second copy of a block is not announced"),
        ("none", "the events cannot be read"),
    ],
)
def test_the_probe_tells_how_removals_are_announced(fault, behaviour):
    assert observe_removals(ToyTarget(("events", fault))) == behaviour


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [("none", SetupFailure, "published no KV event"), ("gaps", EngineError, "lost")],
)
def test_missing_events_are_never_a_pass(fault, error, cause):
    with pytest.raises(error, match=cause):
        send_and_listen(ToyTarget(("events", fault)), [{"prompt": prompt} for prompt in PROMPTS])


def test_silence_is_a_behaviour_too():
    assert observe_wire_format(ToyTarget(("events", "none"))) == "none are published"


@pytest.mark.parametrize("locked", [0, 3])
def test_a_lock_that_stays_is_caught(case, monkeypatch, locked):
    monkeypatch.setattr("kvconform.connectors.lmcache._UNLOCKED_WITHIN_S", 0.01)
    for name in ("send_concurrently", "send_and_abort"):
        monkeypatch.setattr(leak_checks, name, lambda *_, **__: 1)
    memory = {"memory_used_bytes": 1, "memory_total_bytes": 9, "read_locked_count": locked}
    client = SimpleNamespace(
        json=lambda _, shape: msgspec.convert({"storage_manager": {"l1_manager": memory}}, shape)
    )
    target = SimpleNamespace(connector=LmcacheServer(None, client), layout=None)
    assert failing(leak_checks, kv_case=case, kv_target=target, kv_prepared=SimpleNamespace(bodies=[])) == (
        LEAKS if locked else set()
    )


def frames(*events):
    return [b"", (5).to_bytes(8), msgspec.msgpack.encode([1.5, list(events), 1])]


def test_both_wire_formats_give_the_same_events():
    stored = {"block_hashes": [9], "parent_block_hash": None, "token_ids": [4, 5], "block_size": 2}
    arrays = decode_batch(
        frames(
            ["BlockStored", *stored.values(), None, "GPU", None, None, 1, "a later field"],
            ["BlockRemoved", [9], "CPU"],
            ["SomethingNew", 1],
        )
    )
    maps = decode_batch(frames({"type": "BlockStored", **stored, "medium": "GPU", "group_idx": 1, "new": 0}))
    assert arrays.events == maps.events == [BlockStored(**stored, medium="GPU", group_idx=1)]
    assert (maps.number, maps.rank) == (5, 1)
    assert [arrays.wire_format, maps.wire_format] == [
        f"{one}, with hashes as integers" for one in ("arrays", "maps")
    ]


@pytest.mark.parametrize(
    "message",
    [
        [b"{}"],
        [b"", b"", b"\xc1"],
        frames({"kind": 1}),
        frames({"type": "BlockStored"}),
        frames(3),
        frames([]),
    ],
)
def test_another_wire_format_is_named_as_such(message):
    with pytest.raises(UnknownWireFormat):
        decode_batch(message)


@pytest.mark.parametrize(
    ("group", "held", "hit"),
    [
        (KvCacheGroup(SLIDING_WINDOW, 2, window=4), [2, 3], 6),
        (KvCacheGroup(SLIDING_WINDOW, 2, window=4), [1, 3], 2),
        (KvCacheGroup(MAMBA, 2), [2], 4),
        (KvCacheGroup(MAMBA, 2), [], 0),
    ],
)
def test_a_mirror_resumes_only_where_every_group_can(group, held, hit):
    mirror, prompt = EventMirror(), list(range(7))
    mirror.apply(BlockStored([1, 2, 3], None, prompt[:6], 2, group_idx=0))
    mirror.apply(BlockStored(held, None, prompt[:6], 2, group_idx=1))
    assert (
        mirror.predict_hit(
            prompt, Layout(groups=(*full_attention_groups(2), group), block_size=2, num_blocks=9)
        )
        == hit
    )


def test_a_mirror_counts_the_copies_of_a_block():
    mirror, layout = EventMirror(), Layout(groups=full_attention_groups(2), block_size=2, num_blocks=9)
    hits = []
    for event in [BlockStored([1], None, [0, 1], 2)] * 2 + [BlockRemoved([1])] * 2:
        mirror.apply(event)
        hits.append(mirror.predict_hit([0, 1, 2], layout))
    assert hits == [2, 2, 2, 0]
