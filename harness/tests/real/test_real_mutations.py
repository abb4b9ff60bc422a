"""A mutation test of `gate` on real vLLM: each costly change blocks, and each harmless one passes.

It prints the table of docs/concepts/validation.md. Installs engines.
"""

from pathlib import Path

import pytest

from kvconform.records.compare import compare
from kvconform.records.cost import metric_change_text
from kvconform.records.policy import Policy
from kvconform.records.storage import load_record
from kvconform.support.yaml_files import read_yaml, yaml_text
from samples import TRICKY

COMPOSE = """\
services:
  vllm:
    image: vllm/vllm-openai:v{release}
    command: Qwen/Qwen3-30B-A3B -tp 2 --max-model-len 32768 --kv-cache-memory-bytes {mib}M {flags}
    scale: 2
  router:
    image: lmcache/lmstack-router
    command: --routing-logic {routing}
"""
# Each replica's cache is about as large as its traffic needs, which is where a load is noisiest.
CACHE_MIB = {"busy log": 6144, "agents": 4800, "mooncake": 24_576}
AGENTS = {
    "generator": "agent",
    "sessions": 96,
    "turns": 6,
    "prefix_tokens": 512,
    "turn_tokens": 1500,
    "reply_tokens": 30,
}
TIER = {"share": 1 / 3, "flags": "--kv-offloading-size 128"}
SLOWER = "--new-arg=--scheduler-cls=under_load.StepsOnePercentSlower"
COSTLY = {
    "caching off": ({}, {"flags": "--no-enable-prefix-caching"}),
    "a third of the cache": ({}, {"share": 1 / 3}),
    "round robin": ({}, {"routing": "roundrobin"}),
    "tier removed": (TIER, {"share": 1 / 3}),
    "blocks of 1,536": ({}, {"flags": "--block-size 1536"}),
}
HARMLESS = {
    "the same release": ({}, {}),
    "another port": ({}, {"flags": "--port 9000"}),
    "steps 1% slower": ({}, {}, SLOWER),
    "a larger cache": ({}, {"share": 1.5}),
    "0.35.0 to 0.36.0": ({"release": "0.35.0"}, {}),
}


@pytest.fixture(params=CACHE_MIB)
def gate(request, cli, tmp_path, monkeypatch, capsys):
    """Yield a function that gates a mutation, and returns the exit status and prefill's growth in percent."""
    traffic = request.param
    logs = {"busy log": TRICKY / "verdicts/busy.jsonl"}
    if traffic == "mooncake":
        logs[traffic] = request.getfixturevalue("mooncake")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")))

    def write(name, release="0.36.0", share=1, flags="", routing="session"):
        mib = round(share * CACHE_MIB[traffic])
        Path(name).write_text(COMPOSE.format(release=release, mib=mib, flags=flags, routing=routing))

    def run(mutation, old, new, *arguments):
        write("old.yaml", **old)
        write("new.yaml", **new)
        log = ["-i", logs[traffic], "--minutes=1"] if traffic in logs else []
        assert cli("init", "--config=old.yaml", *log).status == 0
        if not log:
            case = Path("cases/own-load.yaml")
            users = {"users": 40, "think_s": 1, "replies": "reused"}
            case.write_text(yaml_text(read_yaml(case) | {"source": AGENTS, "load": users}))
        selection = "-m", "clocked and not hostile"
        result = cli("gate", "old.yaml", "new.yaml", *selection, "--remedy-budget=0", *arguments)
        records = (load_record(Path(f"kvconform-results/{side}.json")) for side in ("old", "new"))
        (cost,) = compare(*records, [], Policy()).costs.values()
        rates = f"{cost.old.rate:.1%} -> {cost.new.rate:.1%}"
        changes = f"prefill {metric_change_text(cost.prefill)} | TTFT {metric_change_text(cost.load.ttft)}"
        rows.append(f"| {traffic} | {mutation} | {rates} | {changes} | {result.out.partition(':')[0]} |")
        return result.status, cost.percent

    rows = []
    yield run
    with capsys.disabled():
        print("", *rows, sep="\n")


@pytest.mark.parametrize("mutation", COSTLY)
def test_a_mutation_that_costs_over_5_percent_blocks(gate, mutation):
    status, percent = gate(mutation, *COSTLY[mutation])
    assert status == 1 or percent <= 5


@pytest.mark.parametrize("mutation", HARMLESS)
def test_a_harmless_mutation_passes(gate, mutation):
    assert gate(mutation, *HARMLESS[mutation])[0] == 0
