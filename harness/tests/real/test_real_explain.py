"""`explain` on real releases: each cause alone, each fix as printed, and the guide. Installs engines."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

import volatile_logs as logs
from kvconform.measuring.recording import case_record
from kvconform.support.directories import FIXTURES
from kvconform.support.yaml_files import read_yaml, yaml_text
from loads import inline, write_load
from samples import CHECKOUT, TRICKY


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def repeated(prompts, rounds=3, gap_s=5, blocks=8):
    """Return a source that sends some prompts round after round, each with a new last token."""
    order = list(range(prompts)) * rounds
    rows = (
        (one, gap_s * at, 512 * blocks + 1, 1, [*[one] * blocks, 1000 + at]) for at, one in enumerate(order)
    )
    return inline(*rows, block_size=512)


def write_one_case_for_each_cause(folder):
    """Write cases whose names begin with the only avoidable cause that each is built to have."""
    small = {"max_model_len": 8192, "args": ["--kv-cache-memory-bytes=1G"]}
    write_load(folder, {"replicas": 2}, "routing", source=repeated(5, rounds=2))
    write_load(folder, {"routing": "round_robin"}, "routing-ranks", source=repeated(5, rounds=2), dp=2)
    write_load(folder, {"replicas": 4}, "not_yet_computed", source=repeated(1, rounds=4, gap_s=0))
    write_load(folder, {}, "evicted", source=repeated(5), engine=small)
    for model, blocks in (("gptoss", 1500), ("qwen3next", 40)):
        engine = {"max_model_len": 8192, "num_blocks": blocks}
        write_load(
            folder,
            {},
            "evicted-" + model,
            source=repeated(40, rounds=2, blocks=14),
            engine=engine,
            model=model,
            name="evicted",
        )
        # Each prefix is sent twice, and ends in the middle of the first prompt.
        rows = ((at, 5 * at, 7168, 1, [*[at // 2] * 13, 1000 + at]) for at in range(40))
        source = inline(*rows, block_size=512)
        write_load(
            folder, {}, "state-" + model, source=source, engine=engine, model=model, name="state_not_kept"
        )
    short = inline(*((at, at, 100 + at, 1, [1, 2 + at] if at else [1]) for at in range(9)), block_size=100)
    write_load(folder, {}, "block_rounding", source=short, engine={"block_size": 128})
    logs.write_log(folder / "stamped.jsonl", logs.generated_calls(), logs.stamp_each_turn)
    write_load(folder, {}, "prompt_change", source={"file": "../stamped.jsonl"}, model="qwen3chat")
    logs.write_weka(folder / "models.json", "abcd")
    write_load(folder, {}, "isolation", source={"file": "../models.json"})


def test_a_workload_with_one_cause_gets_nearly_all_its_avoidable_misses_attributed_to_it(cli, tmp_path):
    write_one_case_for_each_cause(tmp_path)
    result = cli("explain", "--vllm=0.36.0", "--json", "--remedy-budget=0")
    shares = {}
    for found in json.loads(result.out):
        missed, cause = found["missed_tokens"], found["case"].split("-")[2]
        assert found["hit_tokens"] + sum(missed.values()) == found["prompt_tokens"]
        shares[found["case"]] = missed[cause] / max(sum(missed.values()) - missed["new"], 1), missed
    print(*shares.items(), sep="\n")
    assert (result.status, len(shares)) == (0, 11), result.err
    assert {case: share for case, share in shares.items() if share[0] < 0.95} == {}


@pytest.mark.parametrize("engine", ["0.15.1", "0.22.1", "0.28.0", "0.36.0"], indirect=True)
@pytest.mark.parametrize("model", ["gptoss", "qwen3next"])
def test_the_hits_without_evictions_are_those_of_a_rerun_in_an_ample_cache(engine, tmp_path, model):
    # Twelve sessions take turns. In half of them, a turn drops the last 512 tokens of the one before.
    turns = [(session, turn) for turn in range(2, 6) for session in range(12)]
    rows = (
        (
            session,
            9 * at,
            1536 * turn,
            1,
            [*[session] * (3 * turn - session % 2), *[100 + at] * (session % 2)],
        )
        for at, (session, turn) in enumerate(turns)
    )
    source = inline(*rows, block_size=512)
    records = []
    for size in ("600M", "40G"):
        keys = {"max_model_len": 8192, "args": ["--enable-prefix-caching", f"--kv-cache-memory-bytes={size}"]}
        case = write_load(tmp_path, {}, source=source, model=model, engine=keys)
        records.append(case_record(engine.simulate(engine.prepared(case))))
    small, ample = records
    regained = np.subtract(ample.hits.observed, small.hits.observed)
    evicted = np.array(small.misses.tokens["evicted"])
    assert (small.misses.unsure_tokens, ample.misses.total("evicted")) == (0, 0)
    assert evicted[::2].tolist() == regained[::2].tolist()
    assert evicted.sum() > 0.2 * small.dataset.prompt_tokens
    # A release may keep a state at a branch only if the prefix is still cached. It was then never evicted.
    never_kept = small.misses.total("state_not_kept") - ample.misses.total("state_not_kept")
    assert (evicted <= regained).all()
    assert evicted.sum() + never_kept == regained.sum()


def applied_as_printed(document, change, folder):
    """Return a case with each step of a printed fix done as a user would do it."""
    document = json.loads(json.dumps(document))
    for step in change.split(". "):
        if match := re.fullmatch(r"Add (--.*)", step):
            document.setdefault("engine", {}).setdefault("args", []).extend(match[1].split())
        elif match := re.fullmatch(r"Raise the capacity of a CPU tier .* to (\d+) GiB", step):
            document["engine"]["args"].append(f"--kv-offloading-size={match[1]}")
        elif match := re.fullmatch(r".* \(load.routing: (\w+)(, with no load.router)?\)", step):
            document["load"]["routing"] = match[1]
            if match[2]:
                del document["load"]["router"]
        elif step.endswith("(load.router.kv_events: true)"):
            document["load"]["router"]["kv_events"] = True
        else:
            assert step == "Remove the timestamp that varies from the system prompt"
            logs.write_log(
                folder / "fixed.jsonl", logs.generated_calls(), logs.stamp_each_turn, logs.without_the_stamp
            )
            document["source"] = {"file": "../fixed.jsonl"}
    return document


def test_each_printed_fix_gives_the_printed_result(cli, tmp_path):
    write_one_case_for_each_cause(tmp_path)
    write_load(
        tmp_path, {"replicas": 3}, "prompt_change", source={"file": "../stamped.jsonl"}, model="qwen3chat"
    )
    blind = {"replicas": 4, "routing": "dynamo", "router": {"kv_events": False}}
    write_load(tmp_path, blind, "blind", source=repeated(5, rounds=2))
    for name, arguments in {
        "tier": ["--kv-cache-memory-bytes=1G", "--kv-offloading-size=1"],
        "off": ["--no-enable-prefix-caching"],
    }.items():
        write_load(tmp_path, {}, name, source=repeated(5), engine={"max_model_len": 8192, "args": arguments})
    for name in (
        "state-gptoss",
        "state-qwen3next",
        "block_rounding",
    ):  # A key would override the printed flag.
        document = read_yaml(path := tmp_path / f"cases/{name}.yaml")
        arguments = ["--block-size=128"] if name == "block_rounding" else []
        path.write_text(yaml_text(document | {"engine": {"max_model_len": 8192, "args": arguments}}))
    for name in ("evicted-gptoss", "evicted-qwen3next", "isolation", "not_yet_computed"):
        (tmp_path / f"cases/{name}.yaml").unlink()
    documents = {}
    for path in (tmp_path / "cases").iterdir():
        document = read_yaml(path)
        documents[f"{document['model']}-trace-{document.get('name', path.stem)}"] = document
    result = cli("explain", "--vllm=0.36.0", "--json")
    fixes = [(found["case"], fix) for found in json.loads(result.out) for fix in found["fixes"]]
    (tmp_path / "fixed").mkdir()
    for number, (case, fix) in enumerate(fixes):
        document = applied_as_printed(documents[case], fix["change"], tmp_path) | {"name": f"fix{number:02}"}
        (tmp_path / f"fixed/{number:02}.yaml").write_text(yaml_text(document))
    applied = json.loads(cli("simulate", "--vllm=0.36.0", "--cases=fixed", "--json", "-n", "2").out)
    print(*((case, fix["change"]) for case, fix in fixes), sep="\n")
    keys = ("prompt_tokens", "hit_tokens", "prefill_tokens")
    assert [[*map(one.get, keys), one["ttft_s"]["p90"]] for one in applied] == [
        [*map(fix.get, keys), fix["ttft_p90_s"]] for _, fix in fixes
    ]
    kinds = (
        "timestamp session cache_aware llm_d) llm_d_precise dynamo kv_events "
        "fp8 memory-bytes offloading-size Raise block-size retention enable-prefix"
    )
    assert [kind for kind in kinds.split() if not any(kind in fix["change"] for _, fix in fixes)] == []


def test_prompts_that_are_shorter_than_a_block_name_the_block_size(cli, tmp_path):
    """These are the prompts of https://github.com/vllm-project/vllm/issues/51198."""
    shutil.copy(FIXTURES / "regressions/qwen35moe.profile.yaml", tmp_path)
    source = inline((0, 0, 561, 1, [1]), (0, 2, 570, 1, [1, 2]), block_size=561)
    engine = {"max_model_len": 16384, "args": ["--enable-prefix-caching", "--max-num-batched-tokens=4096"]}
    write_load(tmp_path, None, source=source, engine=engine, model="../qwen35moe.profile.yaml")
    text = " ".join(cli("explain", "--vllm=0.29.0").out.split())
    assert (
        "block_rounding 561 49.6% the prefix ends inside a block, and the block size is 1,056 tokens" in text
    )
    assert re.search(r"1 50% 49.5% .* Add --prefix-match-unit 16", text)


def test_the_guide_shows_real_output_in_which_routing_comes_first(cli, tmp_path, public_file):
    (tmp_path / "weka").symlink_to(public_file("trace_0291.json", "WEKA's").parent)
    shutil.copy(TRICKY / "verdicts/coder.yaml", tmp_path)
    guide = (CHECKOUT / "docs/guides/low-hit-rate.md").read_text()
    first, second, shown = re.search(
        r"\$ kvconform (init .*?)\n\$ kvconform (.*?)\n(.*?)```", guide, re.S
    ).groups()
    assert "The main cause is routing" in cli(*shlex.split(first)).out
    result = cli(*shlex.split(second))
    assert (result.status, result.out[: len(shown)]) == (0, shown), result.out
    assert re.search(r"(?m)^  1 .*load.routing", shown)
