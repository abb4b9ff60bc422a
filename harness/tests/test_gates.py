"""gate and bisect, and the search for a remedy. tests/real has them on real releases."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fake_engine import FakeEngine, serving
from kvconform.errors import EngineError
from kvconform.gating.bisect import narrowed
from kvconform.gating.remedy import best_of, trials
from kvconform.gating.runs import Runner
from kvconform.gating.sides import Engine, parse_side
from kvconform.records.causes import ChangedSetting, Rerun, changed_settings
from kvconform.records.cost import Cost, Reuse
from kvconform.records.record import CaseRecord, Served
from kvconform.targets.processes import environments
from records import hits, run_record, typed
from samples import CHAT, CHECKOUT, write_case


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_case(tmp_path, "chat", CHAT, snapshot=False)


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("v0.35.0", Engine("0.35.0")),
        ("vllm==0.32.0, lmcache==0.5.7.post1", Engine("0.32.0", lmcache="0.5.7.post1")),
        ("0.36.0rc1", Engine("0.36.0rc1")),
        ("localhost:8000", Engine(url="http://localhost:8000")),
    ],
)
def test_sides_as_people_write_them(text, engine):
    assert parse_side(text, None) == engine


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gate", "0.22.json", "0.35.0"], "'0.22.json' is no file"),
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
    assert (result.status, "more tokens on qwen30-trace-chat" in result.out.splitlines()[0]) == (1, True), (
        result
    )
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


def test_a_side_that_dies_or_is_absent_is_inconclusive_and_leaves_no_earlier_verdict(
    cli, gate_fakes, qwen, tmp_path
):
    verdict = tmp_path / "kvconform-results/verdict.md"
    assert (gate_fakes(faults=["dies"]).status, verdict.read_text()[:15]) == (2, "## INCONCLUSIVE")
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as closed:
        pass
    assert cli("gate", closed, closed).status == 2
    assert {path.name for path in verdict.parent.iterdir()} == {"verdict.md", "verdict.html"}
    assert "127.0.0.1" not in verdict.read_text()


def test_the_settings_to_undo_come_from_the_records_alone():
    def case(flags, **settings):
        return CaseRecord(
            "m", deployment=Served(flags, [], {f"cache.{k}": v for k, v in settings.items()}, "1")
        )

    old = case([], same="1", size=16, gone=1, eager=True, place="[masked]")
    new = case(["--size=32"], young=0, on=True, off=False, same=1, size=32, eager=False, place="x")
    assert [(one.undone.words, one.is_default) for one in changed_settings(old, new)] == [
        (["--size=16"], False),
        (["--eager"], True),
        (["--young=None"], True),
        (["--no-on"], True),
    ]


def test_no_known_cause_is_named_where_causes_are_looked_for():
    package = CHECKOUT / "harness/kvconform"
    files = [*package.glob("gating/*.py"), *package.glob("*/causes.py")]
    assert [path.name for path in files if "retention" in path.read_text()] == []


def search(names, hit_with, known=()):
    """The best flags, and how many reruns it took. Of 100 tokens, the old release hit 50."""
    settings, reruns = [ChangedSetting(name, "1", "2", True) for name in names], []

    def rerun(undone):
        reruns.append(undone)
        hit = hit_with({one.option for one in undone})
        return None if hit is None else Rerun(undone, Cost(Reuse(100, 50), Reuse(100, hit)), 1, 0)

    groups = [tuple(one for one in settings if one.option in group) for group in known]
    best = best_of(list(trials(settings, groups, 60, rerun)))
    return best and "".join(one.option for one in best.settings), len(reruns)


@given(st.sets(st.sampled_from("abcde"), min_size=1), st.permutations("abcdexy"))
def test_the_fewest_flags_are_found_among_some_that_fail_or_do_harm(needed, names):
    def hit_with(undone):
        return None if "x" in undone else 0 if "y" in undone else 50 if needed <= undone else 20

    assert set(search(names, hit_with)[0]) == needed


def test_a_partial_remedy_none_at_all_and_one_that_helped_another_case():
    assert search("abc", lambda undone: 35 if "b" in undone else 20)[0] == "b"
    assert search("abc", lambda _: 20)[0] is None
    assert search("abc", lambda undone: 50 if "c" in undone else 20, known=["c"]) == ("c", 1)


@given(st.integers(2, 30), st.data())
def test_narrowing_brackets_the_first_bad_place_as_tightly_as_can_be_known(count, data):
    first_bad, unknown = data.draw(st.integers(1, count - 1)), data.draw(st.sets(st.integers(1, count)))
    good, bad = narrowed(count, lambda place: None if place in unknown else place >= first_bad)
    assert good < first_bad <= bad
    assert set(range(good + 1, bad)) <= unknown


@pytest.mark.parametrize(("package", "ends"), [("vllm", ("1", "9")), ("lmcache", ("0.32,1", "0.32,9"))])
def test_bisect_passes_over_a_broken_release_and_removes_only_what_it_installed(
    cli, monkeypatch, package, ends
):
    def name(release):
        return environments.name_of(*(("0.32", release) if package == "lmcache" else (release,)))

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

    monkeypatch.setattr(Runner, "records", records)
    monkeypatch.setattr(environments, "releases_between", lambda *_: list("2345678"))
    monkeypatch.setattr(environments, "is_installed", lambda *pair: environments.name_of(*pair) in installed)
    monkeypatch.setattr(environments, "free_gb", lambda: 25 - 7 * len(installed))
    monkeypatch.setattr(environments, "remove", installed.discard)
    result = cli("bisect", *ends)
    first, unknown = (replace(parse_side(ends[0], None), **{package: release}).name for release in "65")
    assert f"The first release that blocks is {first}, or one that was inconclusive: {unknown}." in result.out
    assert (result.status, most.at_once) == (1, 3)
    assert {name("1")} <= installed <= set(map(name, "146"))
