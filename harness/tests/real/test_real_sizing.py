"""Sizing with `simulate` on a real release, and the outputs that the sizing guide shows. Installs engines."""

import json
import re
import shlex

import pytest

from kvconform.cases.loading import load_cases
from kvconform.cases.variations import parse_varied_settings, with_variations
from kvconform.errors import EngineError
from kvconform.measuring.feasibility import impossible_points
from loads import write_load
from samples import CHECKOUT

GUIDE = (CHECKOUT / "docs/guides/size-a-cache.md").read_text()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cases").mkdir()


@pytest.mark.parametrize("heading", ["How many GPUs", "The GPU's cache", "The CPU tier", "Which router"])
def test_the_guide_shows_real_output(cli, tmp_path, public_file, heading):
    section = GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", section, re.S):
        (tmp_path / name).write_text(text)
    if "requests.jsonl" in section:
        (tmp_path / "requests.jsonl").symlink_to(public_file("conversation_trace.jsonl", "Mooncake's"))
    command, shown = re.search(r"\$ kvconform (.*?)\n(.*?)```", section, re.S).groups()
    result = cli(*shlex.split(command))
    assert (result.status, result.out[: len(shown)]) == (0, shown), result.out


def test_twice_the_users_need_more_gpus_on_the_deployment_files_release(cli, tmp_path):
    command = "Qwen/Qwen3-30B-A3B -tp 2 --kv-cache-memory-bytes 4G --max-model-len 8192"
    service = {"image": "vllm/vllm-openai:v0.36.0", "command": command}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"llm": service}}))
    source = {"generator": "agent", "sessions": 16, "turns": 12, "prefix_tokens": 512, "turn_tokens": 700}
    load = {"users": 16, "think_s": 1, "replies": "reused", "routing": "session", "warmup": 16}
    write_load(tmp_path, load, source=source | {"reply_tokens": 8}, engine={"config": "../compose.yaml"})
    result = cli("simulate", "--vary=scale=1,2", "--vary=replicas=1,2", "--target=ttft_p90=0.12", "--json")
    found = today, _, crowded, doubled = json.loads(result.out)
    assert (result.status, "on vLLM 0.36.0. Checks: 40 passed" in result.err) == (0, True), result.err
    assert [(one["users"], one["gpus"], one["target"]["fewest_gpus"]) for one in found] == [
        (16, 2, True),
        (16, 4, False),
        (32, 2, False),
        (32, 4, True),
    ], [(one["ttft_s"], one["hit_tokens"] / one["prompt_tokens"]) for one in found]
    rates = [one["hit_tokens"] / one["prompt_tokens"] for one in (today, crowded, doubled)]
    assert rates[1] + 0.1 < rates[0] == pytest.approx(rates[2], abs=0.02)


@pytest.mark.parametrize("engine", ["0.36.0"], indirect=True)
@pytest.mark.parametrize(
    ("setting", "starts"),
    [("tp=3", False), ("--kv-cache-memory-bytes=1900M", False), ("--kv-cache-memory-bytes=1930M", True)],
)
def test_a_point_is_refused_only_if_the_release_refuses_it(engine, tmp_path, setting, starts):
    cases = load_cases([write_load(tmp_path, {"max_requests": 1}, tp=2)])
    (case,) = with_variations(cases, parse_varied_settings([setting]), tmp_path)
    try:
        with engine.servers.start_simulator(case):
            has_started = True
    except EngineError:
        has_started = False
    assert (has_started, not impossible_points(engine.suite, [case], counts_gpus=False)) == (starts, starts)
