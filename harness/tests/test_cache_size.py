"""The size of a cache that no flag states. real/test_real_sizes.py checks these rules on real releases."""

import json
import re
import shutil

import pytest

from kvconform.cases.loading import load_cases
from kvconform.deployments.capacity import GIB, depends_on_default_utilization
from kvconform.deployments.deployment import MEMORY_FLAG
from kvconform.deployments.files.startup_log import read_startup_log
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.deployments.utilization import default_utilization
from kvconform.flags.parsing import last_flag, parse_size_flag
from samples import CHAT, profile_with, write_case
from sized_models import SIZES

EXTENDED = (SIZES / "extended.log").read_text()


@pytest.fixture
def init(cli, tmp_path, monkeypatch):
    """Return what `init` printed, and its cases under load."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        shutil.rmtree("cases", ignore_errors=True)
        result = cli("init", *arguments)
        assert result.status == 0, result.err
        return result.out, load_cases([tmp_path / "cases/own-load.yaml"])

    return run


def served(case, vllm="0.36.0"):
    return resolve_deployment(case.deployment, ExtraFlags(), vllm)


def gib(case, vllm="0.36.0"):
    return parse_size_flag(last_flag(served(case, vllm).flags, MEMORY_FLAG), 2**63) / GIB


def cases_with(folder, model="qwen30", **engine):
    return load_cases([write_case(folder, "c", CHAT, model=model, engine=engine)])


def transfer(name, **more):
    return ["--kv-transfer-config", json.dumps({"kv_connector": name, "kv_role": "kv_both"} | more)]


@pytest.mark.parametrize(
    ("model", "vllm", "hardware", "flags", "logged_gib"),
    [
        ("llama-3.1-8b", "0.31.0", "a100", "", 56.21),
        ("qwen3-next-80b", "0.10.2", "h200", "-tp 2", 44.59),
        ("qwen2.5-32b", "0.23.0", "h100", "", 9.35),
        ("qwen3-235b", "0.31.0", "h100", "-tp 8 -q fp8", 40.98),
        ("qwen3-235b", "0.31.0", "h100", "-tp 4 -q fp8", 13.18),
        ("qwen3-235b", "0.31.0", "h100", "-dp 8 -q fp8", 16.75),
    ],
)
def test_the_guessed_range_contains_the_sizes_that_real_servers_logged(
    tmp_path, model, vllm, hardware, flags, logged_gib
):
    """These are the servers of docs/guides/your-deployment.md."""
    ends = cases_with(tmp_path, profile_with(tmp_path, model), args=flags, hardware=hardware, cache="guess")
    low, high = (gib(case, vllm) for case in ends)
    print(f"\n{model} {flags}: {low:.2f} to {high:.2f} GiB, and {logged_gib} in the log")
    assert low < logged_gib < high <= low + (21.001 if "-dp" in flags else 11.001)


def test_on_0_36_a_utilization_of_95_percent_takes_memory_away(init):
    def printed_range(name):
        printed, _ = init("--config", SIZES / name)
        return [float(one) for one in re.search(r"in ([\d.]+) to ([\d.]+) GiB", printed).groups()]

    lost = [
        was - now for was, now in zip(*map(printed_range, ("util-none.yaml", "util-95.yaml")), strict=True)
    ]
    assert lost == pytest.approx([0.05 * 79.18] * 2, abs=0.02)


@pytest.mark.parametrize(
    ("vllm", "engine", "share"),
    [
        ("0.19.1", {}, 0.9),
        ("0.20.0", {}, 0.92),
        ("0.33.0", {}, 0.92),
        ("0.34.0", {}, 1),
        ("0.36.0", {"args": "--no-enable-extensible-kv-cache"}, 0.92),
        ("0.36.0", {"args": "--enable-elastic-ep"}, 0.92),
        ("0.36.0", {"args": "--kv-offloading-size 8"}, 1),
        ("0.36.0", {"args": transfer("LMCacheMPConnector")}, 0.92),
        ("0.36.0", {"args": transfer("LMCacheConnectorV1")}, 1),
        ("0.36.0", {"args": transfer("NixlConnector")}, 0.92),
        ("0.36.0", {"args": [*transfer("NixlConnector"), "--enable-extensible-kv-cache"]}, 1),
        ("0.36.0", {"args": transfer("NixlConnector", kv_buffer_device="cpu")}, 1),
        ("0.36.0", {"args": transfer("MooncakeConnector")}, 1),
        ("0.36.0", {"args": transfer("MooncakeConnector"), "hardware": "mi300x"}, 0.92),
    ],
)
def test_the_default_utilization_follows_the_release_and_its_connectors(tmp_path, vllm, engine, share):
    _, high = cases_with(tmp_path, cache="guess", **engine)
    assert default_utilization(served(high, vllm), vllm) == share
    assert gib(high, vllm) == pytest.approx(share * high.deployment.gpu.memory_gib - 56.87 - 1, abs=0.01)


def test_init_says_which_default_it_took(init):
    assert (
        "default --gpu-memory-utilization of vLLM 0.36.0, which is 1."
        in init("--config", SIZES / "util-none.yaml")[0]
    )
    assert "default --gpu-memory-utilization" not in init("--config", SIZES / "util-95.yaml")[0]


def test_init_keeps_a_flag_that_turns_the_extensible_cache_off(init):
    _, (_, high) = init("--vllm-arg=--no-enable-extensible-kv-cache")
    assert gib(high) == pytest.approx(gib(high, "0.32.0"))


@pytest.mark.parametrize(("size", "is_tested"), [("", True), ("kv-cache-memory-bytes: 4G", False)])
def test_a_files_extensible_cache_flag_is_covered_only_where_it_sizes_the_cache(tmp_path, size, is_tested):
    (tmp_path / "vllm.yaml").write_text(f"enable-extensible-kv-cache: false\n{size}")
    _, high = cases_with(tmp_path, config="../vllm.yaml", cache="guess")
    assert ("--enable-extensible-kv-cache" not in served(high).overridden) == is_tested
    assert (gib(high) == pytest.approx(0.92 * 79.18 - 56.87 - 1, abs=0.01)) == is_tested


@pytest.mark.parametrize(
    ("measured_at", "flags", "vllm", "gained", "asks"),
    [
        ({"utilization": 1}, "", "0.36.0", 0, True),
        ({"utilization": 1}, "", "0.32.0", -0.08, True),
        ({"utilization": 0.92}, "", "0.36.0", 0.08, True),
        ({"utilization": 0.9}, "--gpu-memory-utilization 0.95", "0.36.0", 0.05, False),
        ({"utilization": "default"}, "", "0.32.0", 0, False),
        ({"utilization": "default"}, "--gpu-memory-utilization 0.95", "0.36.0", -0.05, True),
        # Earlier versions of `init` wrote this key.
        ({"gpu_memory_utilization": 0.92}, "", "0.36.0", 0, False),
        ({"gpu_memory_utilization": 0.92}, "--gpu-memory-utilization 0.92", "0.36.0", 0, False),
        ({"gpu_memory_utilization": 0.92}, "--gpu-memory-utilization 0.95", "0.36.0", -0.05, True),
        ({"gpu_memory_utilization": 0.8}, "--gpu-memory-utilization 0.8", "0.36.0", 0, False),
    ],
)
def test_a_measured_size_moves_with_the_utilization(tmp_path, measured_at, flags, vllm, gained, asks):
    (case,) = cases_with(
        tmp_path, args=flags, cache={"source": "log", "bytes": 17 * GIB, "tp": 1} | measured_at
    )
    assert gib(case, vllm) == pytest.approx(17 + gained * 79.18)
    assert depends_on_default_utilization(served(case, vllm)) == asks


@pytest.mark.parametrize("model", ["qwen30", "smollm2", "qwen3next", "gptoss", "deepseek3"])
def test_the_size_after_the_warm_up_wins(init, model):
    _, (case,) = init("--startup-log", SIZES / "extended.log", f"--model={model}")
    assert gib(case) == pytest.approx(17, abs=0.005)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (EXTENDED + EXTENDED.splitlines()[-1].replace("17.00", "16.50"), 16.5),
        (EXTENDED.replace("17.00", "3.00") + EXTENDED, 17),
        (EXTENDED + EXTENDED.partition("Available")[0], 17),
        (EXTENDED + EXTENDED.partition("Extended")[0], 20),
    ],
    ids=["the least of two ranks", "restarted", "restarting", "restarted without it"],
)
def test_the_extended_size_is_that_of_the_last_start(tmp_path, text, size):
    (log := tmp_path / "server.log").write_text(text)
    assert read_startup_log(log).gib == size


def test_decode_context_parallelism_multiplies_the_capacity(init):
    printed, _ = init("--config", SIZES.parent / "fleets/dcp.sh", "--model=deepseek3")
    assert f"{8 * 20 * GIB // 70_272:,} tokens for each engine, in 20 GiB" in printed


def test_a_tiers_size_for_each_rank_counts(init):
    printed, (case, _) = init("--config", SIZES / "perrank.sh")
    assert "the simple CPU tier of 400 GiB" in printed
    assert served(case).tier_tokens == pytest.approx(400 * GIB / 98_304, abs=256)
