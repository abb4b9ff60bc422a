"""KV connectors, data-parallel ranks, KV events and network isolation on real vLLM. Installs engines."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from kvconform.installation.environments import install
from kvconform.models.profiles import load_profile
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support.directories import BUILT_IN_CASES
from samples import CHAT, write_case

PAIR = ("--vllm=0.32.0", "--lmcache=0.5.7.post1")
SMALL = {"block_size": 16, "num_blocks": 100, "max_model_len": 1024}
CHURN = {
    "kind": "trace",
    "model": "smollm2",
    "source": {"generator": "churn", "requests": 60},
    "engine": SMALL,
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_the_faults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))


@pytest.mark.parametrize("vllm", ["0.22.1", "0.35.0", "0.36.0"])
def test_the_offload_estimate_holds_on_fresh_seeds(run_suite, tmp_path, vllm):
    """This covers prompts that are prefilled in one step, and prompts that take several."""
    print("seed", seed := random.randrange(10**6))
    sources = {
        "churn": {"generator": "churn", "requests": 150, "documents": 10},
        "chat": {"generator": "chat", "sessions": 30, "turn_tokens": 120},
    }
    for name, source in sources.items():
        for step in (256, 8192):
            engine = SMALL | {"args": [f"--max-num-batched-tokens={step}", "--max-num-seqs=16"]}
            keys = {
                "source": source | {"seed": seed + step},
                "engine": engine,
                "offload": {"num_tokens": 2400},
            }
            write_case(tmp_path, f"{name}{step}", CHURN, **keys)
    result = run_suite(f"--vllm={vllm}", "-k", "equal_the_estimate or stored_kv", "--no-skips")
    assert result.status == 0, result.output
    hits = [
        (case["local_hits"]["observed"], case["hits"]["observed"]) for case in result.record["cases"].values()
    ]
    fetches = [[total > local for local, total in zip(*pair, strict=True)] for pair in hits]
    print(
        sum(map(len, fetches)), "requests,", sum(map(sum, fetches)), "of them with a fetch from the CPU tier"
    )
    assert all(map(any, fetches))


@pytest.mark.parametrize(
    ("fault", "keys", "caught"),
    [
        ("faulty.HidesEvictions", {"kv_events": True}, {"test_events_predict_each_hit"}),
        (
            "faulty.NamesOtherParents",
            {"kv_events": True},
            {"test_events_predict_each_hit", "test_event_parents_were_announced"},
        ),
        (
            "faulty.KeepsItsTier",
            {"offload": {"num_tokens": 3200}},
            {"test_a_full_reset_empties_the_cpu_tier"},
        ),
        (
            "under_load.FetchesOtherChunks",
            {"offload": {"num_tokens": 3200}},
            {
                "test_loaded_kv_is_the_stored_kv",
                "test_kv_stays_true_under_load",
                "test_kv_stays_true_at_every_boundary",
            },
        ),
    ],
)
def test_a_fault_in_real_vllm_is_caught(run_suite, tmp_path, fault, keys, caught):
    write_case(tmp_path, "churn", CHURN, **keys)
    result = run_suite("--vllm=0.35.0", f"--vllm-arg=--scheduler-cls={fault}", "-m", "live")
    assert (result.checks("failed"), result.checks("error")) == (caught, set()), result.output


@pytest.mark.parametrize(("tier", "engine"), [("offload", ["--vllm=0.35.0"]), ("lmcache", PAIR)])
def test_an_fp8_cache_holds_twice_the_tokens_in_the_same_bytes(run_suite, tmp_path, tier, engine):
    """This holds whether the flag comes from the case or from --vllm-arg."""
    token_bytes = load_profile("smollm2").kv_bytes_per_token

    def capacities(*flags, extra=()):
        args = [f"--kv-cache-memory-bytes={1024 * token_bytes}", *flags]
        keys = {tier: {"gib": 1024 * token_bytes / 2**30}}
        write_case(
            tmp_path, "c", CHURN, engine={"block_size": 16, "max_model_len": 1000, "args": args}, **keys
        )
        result = run_suite(*engine, *extra, "-k", "equal_the_estimate", "--no-skips")
        assert result.status == 0, result.output
        layout = result.record["cases"]["smollm2-trace-c"]["layout"]
        return layout["num_blocks"], layout["tiers"][0]["num_chunks"]

    doubled = tuple(2 * size for size in capacities())
    assert capacities("--kv-cache-dtype=fp8") == doubled
    assert capacities(extra=["--vllm-arg=--kv-cache-dtype=fp8"]) == doubled


def test_the_gate_sees_a_balancer_that_scatters_and_no_change_where_there_is_none(cli):
    case = BUILT_IN_CASES / "smollm2/ranks-balanced.yaml"
    result = cli("gate", "0.24.0", "0.25.0", case)
    fix = "Fix: keep each session on one rank with the header X-data-parallel-rank."
    assert (result.status, fix in result.out, "requests have their old hits" in result.out) == (1, True, True)
    assert [cli("gate", release, release, case).status for release in ("0.24.0", "0.25.0")] == [0, 0]


@pytest.mark.parametrize("vllm", ["0.15.1", "0.17.1", "0.19.1"])
def test_the_cpu_tier_of_an_old_release_gives_back_what_it_stored(run_suite, vllm):
    # These releases refuse --kv-offloading-size without this flag, on a GPU too.
    engine = f"--vllm={vllm}", "--vllm-arg=--disable-hybrid-kv-cache-manager"
    result = run_suite(*engine, "--cases", BUILT_IN_CASES / "smollm2/offload.yaml", "-k", "stored_kv or room")
    assert result.checks("passed") >= {
        "test_loaded_kv_is_the_stored_kv",
        "test_repeats_that_have_room_hit",
    }, result.output


def test_vllms_own_connector_for_lmcache_gives_no_verdict(run_suite, monkeypatch):
    monkeypatch.setenv("LMCACHE_USE_UPSTREAM_MP", "1")
    case = ("--cases", BUILT_IN_CASES / "qwen30/lmcache-ample.yaml")
    result = run_suite(*PAIR, *case, "-k", "external_hits")
    # That connector cannot call this LMCache, so there is nothing to check.
    assert result.verdicts == (2, "INCONCLUSIVE", "INCONCLUSIVE"), result.output
    assert result.checks("error") == {"test_external_hits_equal_the_estimate"}
    assert "does not start: TypeError" in result.output


def test_images_reach_a_release_with_an_older_transformers(run_suite):
    case = ("--cases", BUILT_IN_CASES / "qwen25vl/offload.yaml")
    result = run_suite("--vllm=0.22.1", *case, "-k", "image", "--no-skips")
    assert "test_different_images_share_nothing" in result.checks("passed"), result.output


def test_lmcache_leaves_no_shared_memory_in_either_mode(run_suite, tmp_path):
    before = set(Path("/dev/shm").iterdir())
    for mode in ("lmcache_driven", "engine_driven"):
        engine = {"prefix_caching": False}
        source = CHAT["source"] | {"prefix_tokens": 256}
        write_case(tmp_path, mode, CHURN, source=source, engine=engine, lmcache={"transfer_mode": mode})
    cases = ("--cases", "cases", "--cases", BUILT_IN_CASES / "qwen30/lmcache-crowd.yaml")
    options = ("-m", "live", "--no-skips", "--shrink-budget=0")
    result = run_suite(*PAIR, *cases, *options, "-k", "not restart and not hostile")
    assert (result.status, set(Path("/dev/shm").iterdir()) - before) == (0, set()), result.output
    # Aborts crash this LMCache and leave locks, as fixtures/known-deviations.yaml says.
    crashed = run_suite(*PAIR, *cases, *options, "-k", "hostile")
    known = {"test_every_request_ends_under_load", "test_an_idle_tier_holds_no_lock"}
    assert (crashed.checks("failed"), crashed.checks("error")) == (known, set()), crashed.output
    assert set(Path("/dev/shm").iterdir()) - before == set()


def test_a_slow_machine_does_not_change_what_lmcache_evicts(run_suite):
    case = ("--cases", BUILT_IN_CASES / "qwen30/lmcache-evicting.yaml")
    slow = ("--scheduler-cls=faulty.PrefillsSlowly", "--max-num-batched-tokens=256", "--max-num-seqs=16")
    flags = (f"--vllm-arg={flag}" for flag in slow)
    result = run_suite(*PAIR, *case, *flags, "-k", "external_hits_equal", "--no-skips")
    assert "test_external_hits_equal_the_estimate" in result.checks("passed"), result.output


def test_a_late_commit_does_not_change_what_lmcache_evicts(run_suite, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults") / "late_commits"))
    case = ("--cases", BUILT_IN_CASES / "qwen30/lmcache-two-tier.yaml")
    result = run_suite(*PAIR, *case, "-k", "external_hits_equal", "--no-skips")
    assert "test_external_hits_equal_the_estimate" in result.checks("passed"), result.output


def run_without_a_network(*arguments):
    """Run the live checks in an empty network namespace, where nobody can reach a port that is left open."""
    install("0.35.0")
    load_tokenizer("smollm2")
    script = 'ip link set lo up && HF_HUB_OFFLINE=1 exec "$@"'
    command = [sys.executable, "-m", "kvconform", "test", "--vllm=0.35.0", "-m", "live", *arguments]
    return subprocess.run(
        ["unshare", "-rn", "sh", "-c", script, "sh", *command], capture_output=True, text=True
    )


def test_moe_ranks_with_a_tier_and_events_stay_on_loopback(tmp_path):
    keys = {"dp": 2, "routing": "pinned", "kv_events": True}
    write_case(tmp_path, "experts", CHURN, model="qwen30", **keys)
    write_case(tmp_path, "tier", CHURN, offload={"num_tokens": 1600}, **keys)
    done = run_without_a_network("--no-skips")
    assert done.returncode == 0, done.stdout


def test_a_server_that_listens_beyond_loopback_is_stopped(tmp_path):
    write_case(tmp_path, "churn", CHURN)
    done = run_without_a_network("--vllm-arg=--scheduler-cls=faulty.ListensEverywhere")
    message = "listens beyond loopback, where other machines can reach it, so it was stopped"
    assert (done.returncode, message in done.stdout) == (2, True), done.stdout
