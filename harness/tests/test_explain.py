"""`explain`, and the lines in which other commands name the causes of misses, on toy engines."""

import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import volatile_logs as logs
from kvconform.estimates.miss_causes import CAUSES, PrefixLengths, in_whole_blocks, missed_by_cause
from kvconform.explaining.search import Trial, Untried, find_fixes
from kvconform.installation import environments
from kvconform.layout import Layout, full_attention_groups
from kvconform.measuring.recording import case_record
from kvconform.measuring.servers import ServerManager
from kvconform.records.compare import compare
from kvconform.records.explanation import Change, Outcome
from kvconform.records.policy import Policy
from kvconform.reports.comparison import comparison_report
from kvconform.reports.misses import far_below_line
from kvconform.weightless.protocol import KvCacheGroup, Speculation
from kvconform.weightless.simulation.lookups import _CompactSet
from loads import AGENTS, GROWING, TAKING_TURNS, inline, write_load
from records import record_of
from samples import common_prefix
from toy_core import toy_load, toy_target

SPACED = {"users": 3, "think_s": 1, "replies": "reused"}


@pytest.fixture
def toy_options():
    """The settings of the toy engines that the reruns get."""
    return {}


@pytest.fixture
def explain(cli, toy_simulate, monkeypatch, toy_options):
    @contextmanager
    def start_simulator(servers, case):
        served = servers._suite.as_served(case.deployment, (), case.varied_flags)
        yield toy_target(served, case.load, **toy_options)

    monkeypatch.setattr(ServerManager, "start_simulator", start_simulator)
    monkeypatch.setattr(ServerManager, "start_importing", lambda *_: None)
    monkeypatch.setattr(environments, "install", lambda *_: None)
    return lambda *arguments: cli("explain", "--vllm=0.36.0", *arguments)


def as_json(result):
    assert result.status == 0, result.err
    (found,) = json.loads(result.out)
    assert list(found["missed_tokens"]) == list(CAUSES)
    assert found["hit_tokens"] + sum(found["missed_tokens"].values()) == found["prompt_tokens"]
    return found


def totals(path, **toy):
    misses = case_record(toy_load(path, **toy)).misses
    return {cause: misses.total(cause) for cause in misses.tokens}


ROWS = st.lists(
    st.tuples(
        st.integers(0, 3),
        st.integers(0, 3),
        st.integers(1, 90),
        st.integers(1, 20),
        st.lists(st.integers(0, 1), min_size=6, max_size=6),
    ),
    min_size=2,
    max_size=14,
)


@settings(max_examples=60)
@given(
    ROWS,
    st.integers(1, 3),
    st.sampled_from([8, 12, 500]),
    st.sampled_from(["round_robin", "session", "prefix"]),
    st.sampled_from([{}, {"users": 2}, {"warmup": 1}]),
)
def test_each_requests_counts_add_up(rows, replicas, blocks, routing, load):
    rows = sorted(((*row[:4], row[4][: -(-row[2] // 16)]) for row in rows), key=lambda row: row[1])
    load = load | {"replicas": replicas, "routing": routing}
    with tempfile.TemporaryDirectory() as folder:
        evidence = toy_load(
            write_load(Path(folder), load, source=inline(*rows), engine={"num_blocks": blocks})
        )
    record = case_record(evidence)
    missed = record.misses.arrays(len(record.hits.observed))
    assert (sum(missed.values()) + record.hits.observed).tolist() == record.load.sent.prompts
    assert min(tokens.min() for tokens in missed.values()) >= 0
    assert replicas > 1 or not missed["routing"].any()
    assert blocks < 500 or not missed["evicted"].any()
    assert (missed["block_rounding"] <= 16).all()
    # What is new is worked out again here, token by token, in the order of sending.
    prompts = [[ids[at // 16] for at in range(length)] for _, _, length, _, ids in rows]
    order = [request.index for request in evidence.observations[0].requests]
    for position, index in enumerate(record.load.sent.places):
        earlier = order[: order.index(index)]
        sent = max((common_prefix(prompts[index], prompts[other]) for other in earlier), default=0)
        assert missed["new"][position] == len(prompts[index]) - max(sent, record.hits.observed[position])


@given(st.lists(st.lists(st.integers(0, 50), min_size=7, max_size=7), min_size=1, max_size=5))
def test_the_counts_add_up_whatever_a_faulty_engine_reports(rows):
    lengths = PrefixLengths(*np.array(rows).T)
    missed = missed_by_cause(lengths)
    assert (sum(missed.values()) == lengths.prompt - np.minimum(lengths.hit, lengths.prompt)).all()
    assert all((tokens >= 0).all() for tokens in missed.values())


@pytest.mark.parametrize(
    ("source", "load", "blocks", "toy", "expected"),
    [
        (GROWING, {}, 500, {}, {"new": 262, "block_rounding": 18}),
        (TAKING_TURNS, {}, 40, {}, {"new": 1060, "block_rounding": 4, "evicted": 832}),
        (
            inline(*((0, at, 65, 1, [1] * 5) for at in range(2))),
            {"replicas": 2},
            500,
            {},
            {"new": 65, "routing": 65},
        ),
        (
            inline(*((at, 0, 65, 1, [1] * 5) for at in range(2))),
            {},
            500,
            {},
            {"new": 65, "not_yet_computed": 65},
        ),
        (
            GROWING,
            {},
            500,
            {"faults": ("no hits",)},
            {"new": 262, "block_rounding": 18, "state_not_kept": 384},
        ),
    ],
    ids=["rounding", "evicted", "routing", "at once", "a dead cache that never filled has evicted nothing"],
)
def test_a_miss_gets_the_first_cause_that_applies(tmp_path, source, load, blocks, toy, expected):
    assert totals(write_load(tmp_path, load, source=source, engine={"num_blocks": blocks}), **toy) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [64, 48, 0]),
        ({"match_unit": 4}, [64, 60, 8]),
        ({"speculation": Speculation("eagle3", 2, 1, True)}, [48, 32, 0]),
        ({"speculation": Speculation("eagle3", 2, 1, True, hashed_ahead=1)}, [48, 48, 0]),
        ({"speculation": Speculation("ngram", 2, 1, False)}, [64, 48, 0]),
    ],
)
def test_rounding_takes_the_last_token_a_part_of_a_block_and_a_drafts_block(changes, expected):
    layout = Layout(groups=full_attention_groups(16), block_size=16, num_blocks=9, **changes)
    assert in_whole_blocks(np.array([64, 64, 9]), np.array([100, 64, 100]), layout).tolist() == expected


def test_the_history_of_evictions_forgets_nothing_when_it_is_compacted(monkeypatch):
    monkeypatch.setattr("kvconform.weightless.simulation.lookups._KEYS_BETWEEN_MERGES", 7)
    numbers, kept = [hash(str(number)) for number in range(60)], _CompactSet()
    for number in numbers[:30]:
        kept.add(number)
    assert [number in kept for number in numbers] == [True] * 30 + [False] * 30


def test_each_fix_is_ranked_and_gives_its_result_when_it_is_applied(explain, simulate, tmp_path):
    source = AGENTS | {"sessions": 36, "turns": 6}
    write_load(tmp_path, SPACED | {"replicas": 4, "users": 27}, source=source, engine={"num_blocks": 130})
    found = as_json(explain("--json"))
    *singles, together = found["fixes"]
    prefills = [fix["prefill_tokens"] for fix in singles]
    assert (
        together["prefill_tokens"] < prefills[0] == min(prefills) <= max(prefills) < found["prefill_tokens"]
    )
    assert (prefills, sorted(together["causes"])) == (sorted(prefills), ["evicted", "routing"])
    for fix in found["fixes"]:
        stated = re.findall(r"load\.(routing): (\w+)|Add (\S+) (\w+)", fix["change"])
        options = [f"--vary={'='.join(filter(None, groups))}" for groups in stated]
        (applied,) = json.loads(simulate("--json", *options).out)
        assert (applied["hit_tokens"], applied["ttft_s"]["p90"]) == (fix["hit_tokens"], fix["ttft_p90_s"])


def test_a_cause_that_a_timestamp_hides_is_fixed_together_with_it(explain, tmp_path):
    logs.write_log(tmp_path / "log.jsonl", logs.generated_calls(5, 2), logs.stamp_each_turn)
    write_load(tmp_path, {"replicas": 3}, model="qwen3chat", source={"file": "../log.jsonl"})
    outputs = [tmp_path / name for name in ("run.json", "page.html", "page.md")]
    options = [
        f"--{flag}={path}"
        for flag, path in zip(("run-record", "report-html", "report-markdown"), outputs, strict=True)
    ]
    result = explain("--json", *options)
    found = as_json(result)
    assert found["missed_tokens"]["prompt_change"] > 0.7 * found["prompt_tokens"]
    assert [fix["causes"] for fix in found["fixes"]] == [["prompt_change"], ["prompt_change", "routing"]]
    assert not re.search(
        "Current time|parcel", result.out + result.err + "".join(map(Path.read_text, outputs))
    )
    assert "Current time" in explain("--show-text", *options).out
    assert "Current time" not in outputs[0].read_text()


def test_scaled_traffic_is_explained_with_its_copies(explain, tmp_path):
    logs.write_log(tmp_path / "log.jsonl", logs.generated_calls(4, 1), logs.stamp_each_turn)
    write_load(tmp_path, {"scale": 2, "warmup": 2}, model="qwen3chat", source={"file": "../log.jsonl"})
    found = as_json(explain("--json"))
    assert found["missed_tokens"]["prompt_change"] == pytest.approx(found["fixes"][0]["hit_tokens"], rel=0.1)


def test_a_case_without_a_load_is_sent_one_request_at_a_time(explain, tmp_path):
    write_load(tmp_path, None, source=inline(*((at, 0, 65, 1, [1] * 5) for at in range(2))))
    found = as_json(explain("--json"))
    assert (found["hit_tokens"], "one at a time" in found["notes"][0]) == (64, True)


@pytest.mark.parametrize(
    ("option", "fault", "note"),
    [
        ("--remedy-budget=0", None, "No fix was tried, because --remedy-budget is 0."),
        ("--remedy-budget=1e-9", None, "Not proven, because --remedy-budget was spent: Add --num-gpu-blocks"),
        ("-n=1", "foreign kv", "Not proven, because vLLM 0.36.0 then fails test_"),
        ("-n=1", "loses", "Not proven, because the run did not finish (vLLM stalled"),
    ],
)
def test_a_fix_that_was_not_proven_is_not_recommended_and_says_why(
    explain, tmp_path, toy_options, option, fault, note
):
    write_load(tmp_path, {}, source=TAKING_TURNS, engine={"num_blocks": 40})
    toy_options["faults"] = (fault,)
    found = as_json(explain("--json", option))
    assert (found["fixes"], found["notes"][0][: len(note)]) == ([], note)


def test_a_change_that_only_helps_beside_another_or_not_at_all_is_left_out():
    changes = {
        name: Change("evicted", name, "", (name, "1")) for name in ("good", "better", "useless", "refused")
    }
    prefills = {"good": 80, "better": 50, "useless": 100, "better good": 49.9, "better useless": 50}

    def rerun(batch):
        names = (" ".join(change.text for change in one) for one in batch)
        return [
            Trial(Outcome(100, 0, prefills[name]), {"evicted": 9}) if name in prefills else Untried("no")
            for name in names
        ]

    baseline = Trial(Outcome(100, 0, 100), {"new": 1000, "evicted": 100, "routing": 1})
    fixes, notes = find_fixes(baseline, {"new": [], "evicted": list(changes.values())}.__getitem__, rerun)
    assert [fix.changes for fix in fixes] == [(changes["better"],), (changes["good"],)]
    assert notes == [
        "Tried, and saved less than 1% of the prefill: useless.",
        "Not proven, because no: refused.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-i", "log.jsonl"], "--vllm does not go with -i"),
        (["--trace-block-size=16"], "go with -i LOG"),
        (["-n", "many"], "-n takes one number"),
        (["--remedy-budget=-1"], "must be a number from 0"),
        (["--report-html=cases/busy.yaml"], "busy.yaml"),
    ],
)
def test_bad_options_are_refused(explain, tmp_path, arguments, message):
    case = write_load(tmp_path, {})
    before = case.read_text()
    result = explain(*arguments)
    assert (result.status, message in result.err, case.read_text()) == (2, True, before), result.err


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_fits_the_window_and_has_both_charts_and_examples(explain, tmp_path, browser, width):
    write_load(tmp_path, SPACED | {"replicas": 2}, engine={"num_blocks": 60})
    explain("--report-html=page.html")
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((tmp_path / "page.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.locator("table").last.locator("td.key", has_text="routing").count() == 3


def test_simulate_names_the_main_cause_only_when_hits_are_far_below_the_ideal(simulate, tmp_path):
    write_load(tmp_path, SPACED | {"replicas": 4})
    (line,) = re.findall(r".*far below.*", simulate("--vary=routing=round_robin,session").out)
    assert re.match(
        r"The hit rate with routing round_robin is \S+ far below .* The main cause is routing", line
    )
    assert "far below" not in simulate("--vary=routing=session").out


def findings_of(before, after):
    comparison = compare(record_of({"a": before}), record_of({"a": after}), [], Policy())
    return [
        line for line in comparison_report(comparison, []).findings if re.match("Misses|The hit rate", line)
    ]


def test_a_gate_says_which_cause_grew_and_when_hits_are_far_below_the_ideal(tmp_path):
    ample, small = (
        case_record(toy_load(write_load(tmp_path, {}, source=TAKING_TURNS, engine={"num_blocks": blocks}), 4))
        for blocks in (500, 40)
    )
    grew, far_below = findings_of(ample, small)
    assert grew == "Misses: evicted grew by 832 tokens (the prefix was cached, and was pushed out)."
    assert "is 10.6%, far below the possible 49.8%. The main cause is evicted" in far_below
    assert (findings_of(small, small), findings_of(small, ample)) == ([far_below], [])


def test_the_line_says_which_seed_it_is_about_if_the_seeds_differ(tmp_path):
    case = write_load(tmp_path, {"users": 4, "replicas": 4, "routing": "random"}, source=AGENTS)
    (line,) = far_below_line({"": case_record(toy_load(case, 4))})
    assert line.startswith("The hit rate with the first seed is ")


def test_a_run_that_cannot_tell_two_causes_apart_names_both(tmp_path):
    records = []
    for blocks in (500, 40):
        evidence = toy_load(write_load(tmp_path, {}, source=TAKING_TURNS, engine={"num_blocks": blocks}), 4)
        layout = evidence.observations[0].layout
        groups = (*layout.groups, KvCacheGroup("mamba", 16))
        object.__setattr__(evidence.observations[0], "layout", msgspec.structs.replace(layout, groups=groups))
        records.append(case_record(evidence))
    assert findings_of(*records)[0].startswith("Misses: state_not_kept or evicted grew by 832 tokens")


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ([], ["--cache-tokens=500000"], None),
        (
            [logs.stamp_each_turn],
            ["--cache-tokens=500000"],
            "prompt_change (a timestamp in the system prompt)",
        ),
        ([], ["--cache-tokens=500000", "--replicas=8"], "routing"),
        ([], ["--cache-tokens=500000", "--replicas=2", "--routing=session"], None),
        ([], ["--cache-tokens=3000"], "evicted"),
        (
            [],
            ["--cache-tokens=500000", "--vllm-arg=--no-enable-prefix-caching"],
            "state_not_kept (prefix caching is off)",
        ),
    ],
)
def test_init_names_the_main_cause_when_hits_are_far_below_the_ideal(
    cli, tmp_path, monkeypatch, changes, options, cause
):
    monkeypatch.chdir(tmp_path)
    log = logs.write_log(tmp_path / "log.jsonl", logs.generated_calls(12, 4), *changes)
    result = cli("init", "--model=qwen3chat", "-i", log, *options)
    lines = re.findall(r"far below .* The main cause is (.*)", result.out)
    assert (result.status, [line[: len(cause or "")] for line in lines]) == (0, [cause] if cause else []), (
        result.out
    )
