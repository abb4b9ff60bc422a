"""What `simulate` answers: targets, its table and page, its default release, and impossible points."""

import base64
import json
import re

import numpy as np
import pytest
from msgspec.structs import replace

from kvconform.gating.runs import SideRunner
from kvconform.measuring.demand import ends_with_a_growing_queue
from kvconform.measuring.recording import case_record
from kvconform.reports.answers import target_answer
from kvconform.reports.simulation import simulation_report
from kvconform.reports.sweep import SweepPoint
from kvconform.reports.sweep_charts import sweep_charts
from kvconform.reports.targets import parse_target, sizings
from kvconform.support.seeded import RandomStream
from kvconform.weightless.protocol import RequestResult
from loads import AGENTS, write_load
from records import record_of
from toy_core import toy_load

CASE = "qwen30-trace-busy"
SIZED = {"tp": 2, "engine": {"args": ["--kv-cache-memory-bytes=8G"]}}
TARGET = parse_target(["ttft_p90=2"])


@pytest.fixture(scope="module")
def point(tmp_path_factory):
    """Return a function that makes a point with these GPUs and, for each seed, this TTFT p90."""
    record = case_record(toy_load(write_load(tmp_path_factory.mktemp("point"), {"users": 4})))

    def make(gpus, *ttfts, vary=None, end=None, **metrics):
        runs = [replace(record.load.runs[0], first_token_p90_s=ttft, **metrics) for ttft in ttfts]
        changed = replace(record, load=replace(record.load, gpus=gpus, runs=runs))
        return SweepPoint(f"c-{end}" if end else "c", (vary or {}) | {"replicas": gpus}, changed, end)

    return make


def answer(*points, target=TARGET):
    headline, lines = target_answer(sizings(points, target), target)
    return " ".join([headline, *lines])


def test_the_fewest_gpus_win_in_any_order(point):
    assert answer(point(8, 0.5), point(2, 9), point(4, 1.2)) == (
        "4 GPUs keep TTFT p90 under 2 s: 1.20 s with replicas 4."
    )
    assert answer(point(4, 1), point(8, 0.5)).endswith("No point with fewer GPUs was run.")


def test_a_margin_within_the_timing_error_is_named_on_both_sides_of_the_target(point):
    assert answer(point(2, 2.2), point(3, 1.8), point(4, 1.6), point(5, 1.4)) == (
        "3 GPUs keep TTFT p90 under 2 s: 1.80 s with replicas 3. "
        "The margin of 10% is within the timing model's known error of 25%. "
        "For a wider margin, take 5 GPUs (1.40 s with replicas 5). "
        "2 GPUs (2.20 s with replicas 2) might do: "
        "the miss of 10% is within the timing model's known error of 25%."
    )


def test_with_no_point_under_the_target_the_nearest_is_named(point):
    assert answer(point(2, 9), point(4, 3)).startswith(
        "No point keeps TTFT p90 under 2 s. The nearest is 3.00 s with replicas 4, on 4 GPUs. Try more GPUs"
    )
    assert answer(point(2, 2)).startswith("No point keeps")


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"is_overloaded": True}, "The queue was still growing on 2 GPUs"),
        ({"is_queue_growing": True}, "The queue was still growing on 2 GPUs"),
        ({"users": 3}, "fewer users ran than were asked for"),
    ],
)
def test_a_low_ttft_does_not_meet_the_target_if_the_run_cannot_show_it(point, metrics, cause):
    assert answer(point(2, 0.1, **metrics), point(4, 1)).startswith("4 GPUs keep")
    assert cause in answer(point(2, 0.1, **metrics))


def test_the_worst_seed_and_every_percentile_decide(point):
    assert answer(point(2, 1, 3), point(4, 1, 1.1)).startswith("4 GPUs keep TTFT p90 under 2 s: 1.10 s")
    points = point(2, 1, first_token_p50_s=0.9), point(4, 1, first_token_p50_s=0.2)
    assert answer(*points, target=parse_target(["ttft_p90=2", "ttft_p50=.5"])).startswith(
        "4 GPUs keep TTFT p50 under 0.5 s and p90 under 2 s: 0.20 s and 1.00 s"
    )


def test_lighter_traffic_is_no_answer_for_heavier_traffic(point):
    points = [point(gpus, 3 * scale / gpus, vary={"scale": scale}) for scale in (1, 2, 9) for gpus in (2, 4)]
    assert answer(*points).startswith(
        "The fewest GPUs that keep TTFT p90 under 2 s: 2 for scale 1; 4 for scale 2; "
        "none of those tried for scale 9."
    )


def test_a_guessed_cache_must_meet_the_target_at_both_ends(point):
    found = answer(
        point(2, 3, end="low"), point(4, 1, end="low"), point(2, 1, end="high"), point(4, 1, end="high")
    )
    assert found.startswith("4 GPUs keep")
    assert "At the high end alone, 2 GPUs (1.00 s with replicas 2) would do." in found


def test_a_failed_check_keeps_the_headline(point):
    points = [point(2, 1)]
    record = replace(record_of({"c": points[0].record}), verdict="FAILED")
    report = simulation_report(record, points, TARGET)
    assert (report.verdict[:6], report.good) == ("FAILED", False)


def test_a_target_is_answered_over_replicas_and_tensor_parallelism(simulate, tmp_path):
    write_load(tmp_path, {"users": 8, "speed": {"step_ms": 100}}, **SIZED)
    sweep = ("--vary=replicas=2,1", "--vary=tp=4,2", "--target=ttft_p90=0.5")
    result = simulate(*sweep, "--json")
    found = [
        (one["gpus"], one["target"]["met"], one["target"]["fewest_gpus"]) for one in json.loads(result.out)
    ]
    assert found == [(8, True, False), (4, True, True), (4, False, False), (2, False, False)]
    lines = simulate(*sweep).out.splitlines()
    assert re.fullmatch(r"4 GPUs keep TTFT p90 under 0.5 s: 0\.\d+ s with replicas 2, tp 2\.", lines[0])
    assert [line.split()[:4] for line in lines if "fewest GPUs" in line] == [["2", "2", "4", "8"]]
    assert (result.status, simulate("--target=ttft_p90=0.001").status) == (0, 1)


def test_without_a_target_the_headline_has_the_metrics(simulate, tmp_path):
    write_load(tmp_path, {"users": 8}, **SIZED)
    assert re.match(
        r"On 2 GPUs, the hit rate is [\d.]+% of a possible [\d.]+%, and TTFT p90 is", simulate().out
    )
    assert re.match(
        r"The hit rate is .*The lowest TTFT p90 is .* with users 1\.\n", simulate("--vary=users=8,1").out
    )
    assert json.loads(simulate("--json").out)[0]["target"] is None


@pytest.mark.parametrize(
    ("load", "ran"),
    [
        ({"users": 8}, 8),
        ({"users": 20}, 8),
        ({"users": 8, "max_requests": 3}, 3),
        ({"users": 4, "warmup": 31}, 1),
    ],
)
def test_it_says_when_fewer_users_ran(simulate, tmp_path, load, ran):
    write_load(tmp_path, load | {"think_s": 0})
    (found,) = json.loads(simulate("--json").out)
    assert (found["users_asked"], found["offered_requests_per_s"]) == (load["users"], None)
    assert found["users"] == ran
    assert (f"only {found['users']} of {load['users']} users ran" in simulate().out) == (ran < load["users"])


def test_the_offered_rate_is_that_of_the_trace_however_slow_the_server_is(simulate, tmp_path):
    write_load(tmp_path, {"replies": "reused"}, source=AGENTS | {"sessions": 40})
    quick, slow = json.loads(simulate("--json", "--vary=speed.step_ms=0.1,100").out)
    assert quick["offered_requests_per_s"] == slow["offered_requests_per_s"] > 5 * slow["requests_per_s"]
    assert quick["offered_requests_per_s"] == pytest.approx(quick["requests_per_s"], rel=0.02)
    assert (quick["queue_growing"], slow["queue_growing"]) == (False, True)


def served_in_order(gaps, service_s):
    """Return the results of requests that come after these gaps, at a server that takes one at a time."""
    results, free_s = [], 0
    for index, sent_s in enumerate(np.cumsum(gaps).tolist()):
        free_s = max(free_s, sent_s) + service_s
        results.append(RequestResult(index=index, engine=0, sent_s=sent_s, first_token_s=free_s))
    return results


@pytest.mark.parametrize(
    ("gaps", "grows"),
    [
        ([0.09] * 1000, True),
        ([0.2] * 850 + [0.07] * 150, True),
        ([0.2] * 400 + [0.02] * 200 + [0.2] * 400, False),
        ([0.2] * 500 + [0.11] * 500, False),
        (([10] + [0] * 49) * 20, False),
        ([0.2] * 5, False),
    ],
    ids=["from the start", "only at the end", "a peak that drains", "busier", "bursts", "few"],
)
def test_a_queue_counts_as_growing_only_if_it_no_longer_drains(gaps, grows):
    assert ends_with_a_growing_queue(served_in_order(gaps, 0.1)) is grows


def test_random_arrivals_at_a_busy_server_are_no_growing_queue():
    for seed in range(100):
        gaps = -np.log((RandomStream("gaps", seed).below(10**6, 2000) + 1) / 10**6) / 8
        assert not ends_with_a_growing_queue(served_in_order(gaps, 0.1))


def write_deployment(folder, image, name="busy"):
    service = {"image": image, "command": "Qwen/Qwen3-30B-A3B -tp 2 --kv-cache-memory-bytes 8G"}
    (folder / f"{name}.compose.yaml").write_text(json.dumps({"services": {"llm": service}}))
    write_load(folder, {"users": 2}, name, engine={"config": f"../{name}.compose.yaml"})


def test_the_release_defaults_to_the_deployment_files(toy_simulate, tmp_path):
    write_load(tmp_path, {})
    assert "no case has a deployment file that names an image" in toy_simulate().err
    write_deployment(tmp_path, "vllm/vllm-openai:latest")
    assert "names no vLLM release" in toy_simulate().err
    write_deployment(tmp_path, "vllm/vllm-openai:v0.35.0")
    assert f"Simulated {CASE} on vLLM 0.35.0" in toy_simulate().out
    assert f"Simulated {CASE} on vLLM 0.36.0" in toy_simulate("--vllm=0.36.0").out
    write_deployment(tmp_path, "vllm/vllm-openai:v0.34.0", "other")
    result = toy_simulate()
    assert (result.status, "name vLLM 0.34.0 and 0.35.0" in result.err) == (2, True)


def with_decode_pool(flag):
    return SIZED | {"load": {"prefill_replicas": 1}, "decode_pool": {"engine": {"args": [flag]}}}


@pytest.mark.parametrize(
    ("keys", "arguments", "cause"),
    [
        (SIZED, ["--vary=tp=2,3"], "tp-3: the attention heads of qwen30 cannot be divided among 3 GPUs"),
        (SIZED, ["--vary=--kv-cache-memory-bytes=8G,60G"], "28.4 GiB of weights and 60.0 GiB of KV cache"),
        (SIZED, ["--vary=--kv-cache-memory-bytes=8G,1G"], "holds 21,845 tokens, and vLLM starts only if"),
        (SIZED, ["--vary=--num-gpu-blocks-override=100,4"], "holds 256 tokens, and the longest request"),
        (SIZED, ["--vary=--max-model-len=4096,200"], "over the model's length of 200"),
        (SIZED, ["--vary=warmup=0,32"], "warmup-32: load.warmup: it leaves none"),
        (SIZED, ["--vary=scale=1,0.01"], "whole conversations give 0"),
        (SIZED, ["--vary=prefill_replicas=1,2"], "no prefill pool to vary"),
        (SIZED, ["--hardware=l4", "--target=ttft_p90=2"], "do not fit in the 22.03 GiB of one NVIDIA L4"),
        ({"engine": {"cache": "guess"}}, ["--hardware=l40s", "--vary=tp=4,1"], "leave no memory"),
        ({}, ["--target=ttft_p90=2"], "gives no size for the KV cache"),
        (
            with_decode_pool("--kv-cache-memory-bytes=40G"),
            ["--target=ttft_p90=2"],
            "in the decode pool, at TP 1, 56.9 GiB of weights and 40.0 GiB of KV cache do not fit",
        ),
        (
            with_decode_pool("--max-num-seqs=8"),
            ["--target=ttft_p90=2"],
            "in the decode pool, the case gives no",
        ),
        (
            with_decode_pool("--num-gpu-blocks-override=4"),
            ["--vary=users=1,2"],
            "in the decode pool, the KV cache",
        ),
    ],
)
def test_an_impossible_point_is_refused_before_any_run(
    simulate, tmp_path, monkeypatch, keys, arguments, cause
):
    monkeypatch.setattr(SideRunner, "records", lambda *_: pytest.fail("a point was run"))
    write_load(tmp_path, {}, **keys)
    result = simulate(*arguments)
    assert (result.status, result.out, cause in result.err) == (2, "", True), result.err


def test_an_impossible_point_that_is_not_selected_is_no_obstacle(simulate, tmp_path):
    write_load(tmp_path, {}, **SIZED)
    sweep = "--vary=--kv-cache-memory-bytes=8G,60G"
    assert [simulate(sweep, "-k", words).status for words in ("not 60G", "60G")] == [0, 2]


def test_the_axis_is_a_setting_that_was_varied_and_each_load_has_its_own_ideal(point):
    def varied(gpus, users):
        made = point(gpus, 1, vary={"scale": 2, "users": users})
        return SweepPoint("c", made.variation, replace(made.record, ideal_hit_tokens=100 * users))

    hits, ttft, _ = sweep_charts([varied(gpus, users) for users in (8, 16) for gpus in (4, 1, 2)], TARGET)
    assert (hits.x_label, hits.series[0].x) == ("replicas", [1, 2, 4])
    assert [line.label for line in hits.series] == [
        "users 8",
        "users 16",
        "ideal, users 8",
        "ideal, users 16",
    ]
    assert (ttft.series[-1].label, ttft.series[-1].y) == ("target", [2, 2])
    assert not list(sweep_charts([varied(1, 8)], None))


def test_the_page_fits_a_phone_with_whole_legends(simulate, browser, tmp_path):
    write_load(tmp_path, {"users": 4, "max_requests": 8}, **SIZED)
    flags = ("--vary=--long-prefill-token-threshold=1024,2048", "--vary=--kv-cache-memory-bytes=8G,9G")
    simulate("--vary=replicas=1,2", *flags, "--target=ttft_p90=2", "--report-html=page.html")
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "page.html").as_uri())
    assert page.inner_text("h1").startswith("2 GPUs keep")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    edges = page.evaluate(
        "[...document.querySelectorAll('.cards td')].map(td => td.getBoundingClientRect().right)"
    )
    assert (len(edges), max(edges) <= 390) == (8 * 13, True)
    assert page.evaluate("document.images[0].width / document.images[0].naturalWidth") > 0.9
    svg = base64.b64decode(page.get_attribute("img", "src").partition(",")[2]).decode()
    texts = " ".join(re.findall(r"<!-- (.*?) -->", svg)).replace("- -", "--")
    assert "--long-prefill-token-threshold 2048, --kv-cache-memory-bytes 9G" in texts
    page.set_content(svg[svg.index("<svg") :])
    legend, chart = (page.locator(name).bounding_box() for name in ("#legend_1", "svg"))
    assert chart["x"] <= legend["x"] <= legend["x"] + legend["width"] <= chart["x"] + chart["width"]
