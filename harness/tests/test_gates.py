"""`gate`, `bisect` and the search for a fix. tests/real runs them on real releases."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fake_engine import FakeEngine, serving
from kvconform.errors import EngineError
from kvconform.gating.bisect import find_first_bad
from kvconform.gating.fixes import best_of, helpful_reruns
from kvconform.gating.runs import SideRunner
from kvconform.gating.sides import EngineSide, parse_side
from kvconform.installation import environments
from kvconform.measuring import suite
from kvconform.options import OPTIONS, OPTIONS_FILE_FLAG, Options, options_from
from kvconform.records.causes import ChangedSetting, Rerun, changed_settings
from kvconform.records.compare import compare
from kvconform.records.cost import TokenCounts, sequential_cost
from kvconform.records.policy import Policy
from kvconform.support import progress
from kvconform.support.documents import read_json
from records import hits, run_record, typed
from samples import CHAT, CHECKOUT, write_case


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_case(tmp_path, "chat", CHAT, snapshot=False)


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("v0.35.0", EngineSide("0.35.0")),
        ("vllm==0.32.0, lmcache==0.5.7.post1", EngineSide("0.32.0", lmcache="0.5.7.post1")),
        ("0.36.0rc1", EngineSide("0.36.0rc1")),
        ("localhost:8000", EngineSide(url="http://localhost:8000")),
    ],
)
def test_sides_as_people_write_them(text, engine):
    assert parse_side(text, None) == engine


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gate", "0.22.json", "0.35.0"], "'0.22.json' is not a file"),
        (["gate", "1", "2", "--vllm=3"], "as its two arguments"),
        (["gate", "1", "2", "--cases", "absent"], "absent"),
        (["gate", "1", "2", "--out", "cases/chat.yaml"], "not a folder"),
        (["gate", "1", "2", "--report-html", "cases/chat.yaml"], "also an input"),
        (["gate", "1", "2", "--policy", "cases/chat.yaml"], "unknown key"),
        (["bisect", "1,1", "2,2"], "and not in both"),
        (["bisect", "1", "localhost:1"], "bisect takes two releases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_install(cli, tmp_path, arguments, cause):
    result = cli(*arguments)
    assert (result.status, cause in result.err, "installing" in result.err) == (2, True, False), result.err
    assert not (tmp_path / "kvconform-results").exists()


@pytest.fixture
def gate_fakes(cli, qwen, tmp_path):
    def run(*arguments, faults=()):
        fakes = FakeEngine(qwen, tmp_path / "old.log"), FakeEngine(qwen, tmp_path / "new.log", faults)
        with serving(fakes[0]) as old, serving(fakes[1]) as new:
            return cli("gate", "-k", "hits_equal", old, new, "--shrink-budget", 0, *arguments)

    return run


def test_a_gate_leaves_records_and_reports_and_a_record_can_be_either_side(cli, gate_fakes, tmp_path):
    result = gate_fakes("cases", "--junitxml", "junit.xml", faults=["one block short"])
    assert (
        result.status,
        "more tokens than the old one on qwen30-trace-chat" in result.out.splitlines()[0],
    ) == (1, True), result
    assert "cannot start the new side" in result.out
    assert "<failure" in (tmp_path / "junit.xml").read_text()
    files = {path.name: path.read_bytes() for path in (tmp_path / "kvconform-results").iterdir()}
    assert set(files) == {"old.json", "new.json", "old.html", "new.html", "verdict.html", "verdict.md"}
    assert not any(b"127.0.0.1" in content for content in files.values())

    old, new = (f"kvconform-results/{side}.json" for side in ("old", "new"))
    assert cli("gate", old, new).out == result.out
    assert "also an input" in cli("gate", new, old).err
    assert "Fixed or better" in cli("gate", new, old, "--out", "back").out
    assert (tmp_path / old).read_bytes() == files["old.json"]


def test_a_gate_follows_the_policy_among_the_cases(cli, tmp_path):
    new = run_record()
    new["cases"]["m-trace-c"]["hits"] = hits(0, 32, 40)
    for name, record in (("old.json", run_record()), ("new.json", new)):
        (tmp_path / name).write_text(json.dumps(record))
    assert cli("gate", "old.json", "new.json").status == 1
    (tmp_path / "cases/policy.yaml").write_text("{version: 1, max_prefill_percent: 10}")
    result = cli("gate", "old.json", "new.json")
    assert (result.status, "The policy is policy.yaml" in result.out) == (0, True)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_gate_that_measures_nothing_keeps_the_last_results_apart(
    cli, gate_fakes, qwen, tmp_path, monkeypatch
):
    results = tmp_path / "kvconform-results"
    assert gate_fakes().status == 0
    measured = files_in(results)
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as closed:
        pass

    def absent(*_):
        raise EngineError("cannot install vllm==0.3.6")

    monkeypatch.setattr(environments, "install", absent)
    for attempt in (
        lambda: cli("gate", "0.3.5", "0.3.6"),
        lambda: gate_fakes(faults=["dies"]),
        lambda: cli("gate", closed, closed),
    ):
        result, verdict = attempt(), (results / "verdict.md").read_text()
        assert (result.status, "earlier" in result.out, files_in(results / "earlier")) == (2, True, measured)
        assert (verdict[:15], "127.0.0.1" in verdict) == ("## INCONCLUSIVE", False)
        assert measured["new.json"] not in files_in(results).values()


@pytest.mark.parametrize("name", ["old.json", "new.json", "new.html", "verdict.html", "verdict.md"])
def test_a_file_of_someone_elses_is_never_replaced(cli, tmp_path, name):
    (tmp_path / "record.json").write_text(json.dumps(run_record()))
    (tmp_path / name).write_text('{"mine": 1}')
    result = cli("gate", "record.json", "record.json", "--out", ".")
    assert result.status == 2
    assert f"{name}: this was edited, or not written by this command" in result.err
    assert files_in(tmp_path).keys() == {"record.json", name}
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_baseline_that_someone_saved_there_is_not_replaced_either(cli, tmp_path):
    for name in ("record.json", "old.json"):
        (tmp_path / name).write_text(json.dumps(run_record()))
    result = cli("gate", "record.json", "record.json", "--out", ".")
    assert "old.json: this was edited, or not written by this command" in result.err


def test_a_gates_earlier_results_are_replaced_until_someone_adds_to_them(cli, tmp_path):
    (tmp_path / "record.json").write_text(json.dumps(run_record()))
    assert [cli("gate", "record.json", "record.json").status for _ in range(2)] == [0, 0]
    with (tmp_path / "kvconform-results/verdict.md").open("a") as verdict:
        verdict.write("Approved for Tuesday.\n")
    assert "so it is not replaced" in cli("gate", "record.json", "record.json").err


@pytest.mark.parametrize("command", ["gate", "bisect"])
@pytest.mark.parametrize("arguments", [[], ["-k", ""], ["-m", "live"]])
def test_without_cases_it_stops_and_says_how_to_choose(cli, tmp_path, monkeypatch, command, arguments):
    (tmp_path / "cases").rename(tmp_path / "elsewhere")
    monkeypatch.setattr(environments, "install", lambda *_: pytest.fail("it went on"))
    result = cli(command, "0.35.0", "0.36.0", *arguments)
    assert (result.status, "-k" in result.err, "--cases" in result.err, result.out) == (2, True, True, "")


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        ("", "qwen30-trace-chat"),
        (
            "defghi",
            "qwen30-trace-chat, qwen30-trace-d, qwen30-trace-e, qwen30-trace-f, qwen30-trace-g and 2 more",
        ),
    ],
    ids=["one case", "seven cases"],
)
def test_a_filter_that_selects_nothing_is_named_with_some_case_ids(cli, qwen, tmp_path, names, listed):
    for name in names:
        write_case(tmp_path, name, CHAT, snapshot=False)
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as url:
        result = cli("gate", url, url, "-k", "typo")
    assert (result.status, result.out) == (2, "")
    assert result.err.splitlines()[-1] == (
        "kvconform: error: -k typo selects no case or check that can run here, so nothing was run. "
        f"Leave that out, or give -k a part of one of these case ids: {listed}."
    )


def test_a_verdict_on_built_in_cases_says_so(cli, qwen, tmp_path):
    def headline(*arguments):
        with serving(FakeEngine(qwen, tmp_path / "fake.log")) as url:
            return cli("gate", url, url, *arguments).out.splitlines()[0]

    assert "built-in" not in headline("-k", "hits_equal")
    (tmp_path / "cases").rename(tmp_path / "elsewhere")
    assert headline("-k", "hits_equal and qwen30-trace-base-tp1").endswith(
        "on the built-in case qwen30-trace-base-tp1."
    )


def test_each_side_gets_its_own_arguments_after_those_of_both(cli, monkeypatch, tmp_path):
    given = []

    def records(runner, *sides, on_first=None):
        given.extend(runner.suite(side).extra_flags.direct for side in sides)
        return [typed(run_record())] * 2

    monkeypatch.setattr(SideRunner, "records", records)
    assert (
        cli("gate", "1", "1", "--new-arg=--c", "--vllm-arg=--a=1", "--old-arg=--x", "--new-arg=2").status == 0
    )
    words = [[word for flag in flags for word in flag.words] for flags in given]
    assert words == [["--a=1", "--x"], ["--a=1", "--c=2"]]
    assert (
        "--old-arg is for a side that kvconform starts"
        in cli("gate", "localhost:1", "1", "--old-arg=--b").err
    )
    for flag in (
        "--ec-transfer-config={}",
        "--kv-offloading-size=40",
    ):  # A KV connector would allocate the real KV.
        assert "--new-arg: a weightless server cannot" in cli("gate", "1", "1", f"--new-arg={flag}").err


def test_a_gate_loads_each_sides_cases_once(gate_fakes, monkeypatch):
    loaded, load_cases = [], suite.load_cases
    monkeypatch.setattr(suite, "load_cases", lambda *given: loaded.append(given) or load_cases(*given))
    assert (gate_fakes(faults=["one block short"]).status, len(loaded)) == (1, 2)


def test_every_option_reaches_a_side_as_it_was_parsed(tmp_path):
    assert {name[2:].replace("-", "_") for name in OPTIONS} <= vars(Options()).keys()
    given = Options(cases=("-odd name", "a=b"), vllm_arg=("--a", "1"), shrink_budget=0, no_skips=True)
    (word,) = (
        one
        for one in SideRunner(given, [], tmp_path)._command(EngineSide("1"), tmp_path)
        if OPTIONS_FILE_FLAG in one
    )
    received = options_from(read_json(Path(word.partition("=")[2])))
    assert replace(received, vllm=None, artifacts="artifacts", run_record=None) == given


def test_outside_a_terminal_progress_comes_in_plain_lines(gate_fakes, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_AFTER_S", 0)
    printed = gate_fakes(faults=["slow"]).err
    assert re.search(r"running server: measuring qwen30-trace-chat.* \(\d+ of \d+ checks left", printed), (
        printed
    )
    assert "\r" not in printed


def test_an_old_value_that_is_refused_gives_way_to_turning_it_off():
    interval = ChangedSetting("--interval", "576", "0", True)
    refused = replace(interval, is_old_refused=True)
    assert [(one.old_flag.words, one.may_be_turned_off) for one in (interval, refused)] == [
        (["--interval=576"], True),
        (["--interval=None"], False),
    ]


def settings_to_undo(release, old, new, flags=()):
    records = run_record(), run_record()
    for record, settings in zip(records, (old, new), strict=True):
        named = {f"cache.{name}": value for name, value in settings.items()}
        record["cases"]["m-trace-c"]["deployment"] = {
            "flags": flags,
            "notes": [],
            "settings": named,
            "rules": "1",
        }
        record["versions"]["vllm"] = release
    found = changed_settings(compare(*map(typed, records), [], Policy()), "m-trace-c")
    return [(one.old_flag.words, one.is_default) for one in found]


def test_the_settings_to_undo_come_from_the_records_alone():
    old = {"same": "1", "size": 16, "gone": 1, "eager": True, "place": "[masked]"}
    new = {"young": 0, "on": True, "off": False, "same": 1, "size": 32, "eager": False, "place": "x"}
    assert settings_to_undo("9.0", old, new, ["--size=32"]) == [
        (["--size=16"], False),
        (["--eager"], True),
        (["--young=None"], True),
        (["--no-on"], True),
    ]


@pytest.mark.parametrize(("release", "more"), [("0.36.0", []), ("9.0", ["--page-size=1"])])
def test_only_real_flags_are_tried_and_a_newer_release_may_have_more(release, more):
    names = "page_size", "num_gpu_blocks", "num_gpu_blocks_override", "cache_dtype"
    found = settings_to_undo(release, dict.fromkeys(names, 1), dict.fromkeys(names, 2))
    assert [words[0] for words, _ in found] == ["--num-gpu-blocks-override=1", "--kv-cache-dtype=1", *more]


def test_no_known_cause_is_named_where_causes_are_looked_for():
    package = CHECKOUT / "harness/kvconform"
    files = [*package.glob("gating/*.py"), *package.glob("*/causes.py")]
    assert [path.name for path in files if "retention" in path.read_text()] == []


def search(names, hit_with, known=()):
    """Return the best flags to undo and the number of reruns. The old release hit 50 of 100 tokens."""
    settings, reruns = [ChangedSetting(name, "1", "2", True) for name in names], []

    def rerun(undone):
        reruns.append(undone)
        hit = hit_with({one.option for one in undone})
        cost = sequential_cost(TokenCounts(100, 50), TokenCounts(100, hit or 0))
        return None if hit is None else Rerun(undone, cost, cost.percent)

    groups = [tuple(one for one in settings if one.option in group) for group in known]
    best = best_of(list(helpful_reruns(settings, groups, 60, rerun)))
    return best and "".join(one.option for one in best.settings), len(reruns)


@given(st.sets(st.sampled_from("abcde"), min_size=1), st.permutations("abcdexy"))
def test_the_fewest_flags_are_found_among_some_that_fail_or_do_harm(needed, names):
    def hit_with(undone):
        return None if "x" in undone else 0 if "y" in undone else 50 if needed <= undone else 20

    assert set(search(names, hit_with)[0]) == needed


def test_a_partial_fix_none_at_all_and_one_that_helped_another_case():
    assert search("abc", lambda undone: 35 if "b" in undone else 20)[0] == "b"
    assert search("abc", lambda _: 20)[0] is None
    assert search("abc", lambda undone: 50 if "c" in undone else 20, known=["c"]) == ("c", 1)


@given(st.integers(2, 30), st.data())
def test_narrowing_brackets_the_first_bad_place_as_tightly_as_can_be_known(count, data):
    first_bad, unknown = data.draw(st.integers(1, count - 1)), data.draw(st.sets(st.integers(1, count)))
    good, bad = find_first_bad(count, lambda place: None if place in unknown else place >= first_bad)
    assert good < first_bad <= bad
    assert set(range(good + 1, bad)) <= unknown


@pytest.mark.parametrize(("package", "ends"), [("vllm", ("1", "9")), ("lmcache", ("0.32,1", "0.32,9"))])
def test_bisect_passes_over_a_broken_release_and_removes_only_what_it_installed(
    cli, monkeypatch, package, ends
):
    def name(release):
        return environments.environment_name(*(("0.32", release) if package == "lmcache" else (release,)))

    installed, most = {name("1")}, SimpleNamespace(at_once=0)

    def records(_, engine):
        release = getattr(engine, package)
        installed.add(name(release))
        most.at_once = max(most.at_once, len(installed))
        if release == "5":
            raise EngineError("cannot install")
        record = run_record()
        record["versions"][package] = release
        record["cases"]["m-trace-c"]["hits"] = hits(0, 32, 48 if int(release) < 6 else 0)
        return [typed(record)]

    monkeypatch.setattr(SideRunner, "records", records)
    monkeypatch.setattr(environments, "releases_between", lambda *_: list("2345678"))
    monkeypatch.setattr(
        environments, "is_installed", lambda *pair: environments.environment_name(*pair) in installed
    )
    monkeypatch.setattr(environments, "free_gb", lambda: 25 - 7 * len(installed))
    monkeypatch.setattr(environments, "remove", installed.discard)
    result = cli("bisect", *ends)
    first, unknown = (replace(parse_side(ends[0], None), **{package: release}).name for release in "65")
    assert f"The first release that blocks is {first}, or one that was inconclusive: {unknown}." in result.out
    assert (result.status, most.at_once) == (1, 3)
    assert {name("1")} <= installed <= set(map(name, "146"))
