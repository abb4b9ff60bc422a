"""A verdict says what it could not have seen, and the user's own cases decide it."""

import itertools
import math
import shutil

import numpy as np
import pytest
from msgspec.structs import replace as changed

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.layout import TierLayout
from kvconform.measuring.recording import case_record
from kvconform.onboarding.sample import ideal_hit_rate
from kvconform.records.compare import compare
from kvconform.records.policy import Policy
from kvconform.reports.comparison import comparison_report
from kvconform.reports.load import timeline_charts
from kvconform.reports.page import html
from kvconform.reports.text import terminal_lines
from loads import inline, write_load
from records import hits, record_of, run_record, typed
from samples import TRICKY, write_rows
from toy_core import toy_load

SPEED = {"step_ms": 10, "decode_ms": 1, "prefill_ms": 0.1}
VERDICTS = TRICKY / "verdicts"
SCRIPT = "VLLM_LOGGING_LEVEL=INFO vllm serve qwen30 --port 1 --max-num-seqs 8 --quantization awq"


def verdict(old, new):
    lines = terminal_lines(comparison_report(compare(old, new, [], Policy()), []))
    return lines[0], "\n".join(lines)


def with_hits(**by_case):
    """Return a record of sequential cases with these hits. Those named "starter..." are advisory."""
    record = run_record(*by_case)
    for name, tokens in by_case.items():
        record["cases"][name] |= {"hits": hits(0, 0, tokens), "is_advisory": name.startswith("starter")}
    return record


def test_traffic_without_reuse_is_inconclusive_unless_something_blocks():
    none, failing = with_hits(mine=0), with_hits(mine=0)
    failing["checks"][0]["outcome"] = "failed"
    assert verdict(typed(none), typed(none))[0].startswith(
        "INCONCLUSIVE: hardly any prefix is reused on mine"
    )
    assert verdict(typed(none), typed(failing))[0].startswith("BLOCKED")
    assert verdict(typed(none), typed(with_hits(mine=48)))[0].startswith("OK")


def test_other_cases_do_not_stand_in_for_the_users_own_traffic(tmp_path):
    rows = [
        {"timestamp": at, "input_length": 600, "output_length": 2, "hash_ids": [at, 0]} for at in range(9)
    ]
    write_load(tmp_path, {}, "own", source={"file": str(write_rows(tmp_path / "log.jsonl", rows))})
    write_load(tmp_path, {}, "other")
    record = record_of({case.id: case_record(toy_load(case)) for case in load_cases([tmp_path / "cases"])})
    assert verdict(record, record)[0].startswith("INCONCLUSIVE: hardly any prefix is reused on your traffic")


def test_an_advisory_case_blocks_by_a_check_and_not_by_its_cost():
    old, costlier, failing = (with_hits(mine=48, starter=tokens) for tokens in (48, 0, 48))
    failing["checks"][-1]["outcome"] = "failed"
    headline, text = verdict(typed(old), typed(costlier))
    assert (headline[:3], "32% more  advisory" in text) == ("OK:", True), text
    assert verdict(typed(old), typed(failing))[0].endswith(
        "fails the check test_y[starter], unlike the old one."
    )


def test_advisory_cases_decide_where_no_other_can():
    headline, text = verdict(typed(with_hits(fixed=0, starter=48)), typed(with_hits(fixed=0, starter=0)))
    assert (headline[:8], "so their cost decides" in text) == ("BLOCKED:", True)


def test_a_fixed_bug_comes_right_after_the_first_line():
    old = run_record()
    old["checks"][0] |= {"outcome": "failed", "message": "m-trace-c, seed 1: vLLM died"}
    lines = verdict(typed(old), typed(run_record()))[1].splitlines()
    assert lines[2] == "Fixed by this upgrade: vLLM 0.35.0 fails test_x[m-trace-c] (seed 1: vLLM died)."


def test_a_change_is_listed_once_and_none_is_called_harmless():
    old, new = with_hits(mine=48), with_hits(mine=0)
    for record, tokens in ((old, 48), (new, 0)):
        record["cases"]["mine"] |= {"local_hits": hits(0, 0, tokens), "external_hits": hits(0, 0, 0)}
    new["models"]["m"]["behaviours"]["default_block_size"] = 64
    comparison, (_, text) = compare(typed(old), typed(new), [], Policy()), verdict(typed(old), typed(new))
    assert [(one.name, one.effect) for one in comparison.changes] == [
        ("default_block_size", "noted"),
        ("hits:mine", "blocks"),
    ]
    assert ("armless" in text, "which your clients may depend on" in text) == (False, True)


@pytest.mark.parametrize(("blocks", "is_named"), [(9000, True), (60, False)])
def test_it_names_what_the_traffic_did_not_exercise(tmp_path, blocks, is_named):
    case = case_record(toy_load(write_load(tmp_path, {"users": 8}, engine={"num_blocks": blocks})))
    record = record_of(
        {"busy": changed(case, layout=changed(case.layout, tiers=(TierLayout("offload", "1", 16, 9),)))}
    )
    text = verdict(record, record)[1]
    assert ("nothing was evicted" in text, "the CPU tier served no tokens." in text) == (is_named, True)


@pytest.mark.parametrize(
    ("was", "now", "keys", "named"),
    [
        ("--port 1", "--port 2", {}, None),
        ("seqs 8", "seqs 9", {}, None),
        ("seqs 8", "seqs 9", {"args": ["--max-num-seqs=4"]}, "the change of --max-num-seqs is"),
        ("awq", "fp8", {}, "the change of --quantization is"),
        ("--port 1", "--worker-cls a.B", {}, "the change of --worker-cls is"),
        ("--port 1", "--scheduler-cls a.B", {}, "--scheduler-cls is"),
        ("--port 1", "--gpu-memory-utilization 0.5", {}, "the change of --gpu-memory-utilization is"),
        (
            "--port 1",
            "--kv-cache-memory-bytes 9G",
            {"num_blocks": 900},
            "the change of --kv-cache-memory-bytes is",
        ),
        ("LOGGING_LEVEL=INFO", "USE_DEEP_GEMM=1", {}, "the change of VLLM_USE_DEEP_GEMM are"),
    ],
)
def test_a_difference_that_is_overridden_or_ignored_is_named(tmp_path, was, now, keys, named):
    (tmp_path / "old.sh").write_text(SCRIPT)
    (tmp_path / "new.sh").write_text(SCRIPT.replace(was, now))
    path = write_load(tmp_path, {"users": 2, "speed": SPEED}, engine={"config": "../old.sh"} | keys)
    cases = (load_cases([path], tmp_path / name)[0] for name in ("old.sh", "new.sh"))
    headline, _ = verdict(*(record_of({case.id: case_record(toy_load(case))}) for case in cases))
    assert headline.endswith(f"{named} not covered." if named else "for your deployment."), headline


@pytest.mark.parametrize("is_edited_in_place", [False, True])
@pytest.mark.parametrize("first", ["unsized.yaml", "12g.yaml"])
def test_a_size_in_the_new_file_wins_over_cache_tokens(cli, tmp_path, monkeypatch, first, is_edited_in_place):
    def tokens(other=None):
        (case,) = load_cases([tmp_path / "cases/own-load.yaml"], other)
        return resolve_deployment(case.deployment, ExtraFlags()).cache_tokens

    monkeypatch.chdir(tmp_path)
    shutil.copy(VERDICTS / first, "vllm.yaml")
    assert (cli("init", "--config=vllm.yaml", "--cache-tokens=800000").status, tokens()) == (0, 800_000)
    new = shutil.copy(
        VERDICTS / "unsized-then-256m.yaml", tmp_path / ("vllm.yaml" if is_edited_in_place else "new.yaml")
    )
    assert tokens(new) == 256 * 2**20 // 49_152


def chats_and_a_batch_job():
    """An hour of chats that reuse their context, and five busy minutes that share nothing."""
    ids = itertools.count()
    rows = []
    for session in range(1500):
        context = list(itertools.islice(ids, 4))
        rows += [(2.4 * session + 8 * turn, 2088 + 40 * turn, [*context, next(ids)]) for turn in range(6)]
    rows = [row for row in rows if not 1800 < row[0] < 2100]
    rows += [(1800 + job / 12, 2048, list(itertools.islice(ids, 4))) for job in range(3600)]
    for time, length, blocks in sorted(rows):
        yield {
            "timestamp": int(1000 * time),
            "input_length": length,
            "output_length": 600,
            "hash_ids": blocks,
        }


def test_init_picks_a_window_with_the_logs_reuse_and_marks_the_rest_advisory(cli, tmp_path):
    log = write_rows(tmp_path / "log.jsonl", chats_and_a_batch_job())
    assert (
        cli("init", tmp_path / "cases", "--config", VERDICTS / "12g.yaml", "-i", log, "--minutes=1").status
        == 0
    )
    cases = load_cases([tmp_path / "cases"])
    (user_case,) = [case for case in cases if not case.is_advisory]
    window = load_workload(user_case, TraceAccess()).trace
    assert (user_case.id, len(window) < 6000) == ("qwen30-trace-own-load", True)
    assert ideal_hit_rate(window) == pytest.approx(0.55, abs=0.05)


def test_no_line_is_drawn_across_a_gap_in_the_traffic(tmp_path):
    rows = [(at, at / 10 + 600 * (at > 20), 40, 9, [1, 2]) for at in range(40)]
    load = case_record(toy_load(write_load(tmp_path, {}, source=inline(*rows)))).load
    for chart in timeline_charts("on it", {"": load}):
        x, y = np.array(chart.series[0].x), np.array(chart.series[0].y)
        drawn = np.diff(x)[np.isfinite(y[1:] + y[:-1])]
        assert (x.max() > 600, drawn.max() < 10, math.isfinite(y[-1])) == (True, True, True)


def test_what_blocks_comes_before_the_plots(tmp_path):
    (tmp_path / "start.sh").write_text(SCRIPT)
    case = case_record(toy_load(write_load(tmp_path, {}, engine={"config": "../start.sh"})))
    old = record_of({"own": case})
    new = changed(old, checks=[changed(old.checks[0], outcome="failed"), *old.checks[1:]])
    page = html(comparison_report(compare(old, new, [], Policy()), []))
    assert page.index("What blocks") < page.index("<img")
