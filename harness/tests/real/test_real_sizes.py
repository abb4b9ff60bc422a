"""Real releases count the weights, and give their default utilization. Installs engines."""

import json
import re
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from kvconform.cases.loading import load_cases
from kvconform.deployments.deployment import MEMORY_FLAG
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.engines.choice import EngineChoice
from kvconform.engines.vllm import weight_counting
from kvconform.engines.vllm.launch import Launcher
from kvconform.flags.parsing import last_flag
from kvconform.models.describe import describe_model
from kvconform.models.hardware import HARDWARE
from kvconform.models.profiles import built_in_profiles, load_profile
from kvconform.support.directories import FIXTURES
from kvconform.support.yaml_files import yaml_text
from loads import write_load
from samples import CHECKOUT
from sized_models import CONFIGS, SIZES, WEIGHTS_FILE, profile_of

VLLM = "0.36.0"
GIB = 2**30
THE_EXTENSIBLE_DEFAULT = "        if self.enable_extensible_kv_cache:\n            return 1.0\n"


@pytest.fixture(scope="module")
def launcher(request, tmp_path_factory):
    choice = EngineChoice(*getattr(request, "param", VLLM).split(","))
    with closing(Launcher(choice.runtime(tmp_path_factory.mktemp("launcher"), 120))) as started:
        yield started


def test_the_recorded_weights_are_what_vllm_counts(launcher):
    counted = [weight_counting.count_weights(profile_of(name), None, launcher) for name in CONFIGS]
    lines = msgspec.json.Encoder().encode_lines(counted).decode()
    assert lines == WEIGHTS_FILE.read_text(), lines


def test_the_shipped_profiles_have_the_weights_that_vllm_counts(launcher):
    for name in [*built_in_profiles(), *map(str, FIXTURES.glob("regressions/*.profile.yaml"))]:
        profile = load_profile(name)
        assert weight_counting.count_weights(profile, None, launcher) == profile.weights, name


def test_the_headers_on_the_hub_give_what_vllm_counts(launcher):
    profile = describe_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, False)
    assert profile.weights == weight_counting.count_weights(profile, None, launcher)
    assert profile.weights.total.parameters == 134_515_008


def transfer(name, **more):
    return ["--kv-transfer-config", json.dumps({"kv_connector": name, "kv_role": "kv_both"} | more)]


DISAGGREGATED = {"prefill_replicas": 1}
DEPLOYMENTS = [
    ({}, {}),
    ({"hardware": "mi300x"}, {}),
    ({"args": "--no-enable-extensible-kv-cache"}, {}),
    ({"args": "--kv-offloading-size 8"}, {}),
    ({"args": transfer("SimpleCPUOffloadConnector")}, {}),
    ({"args": transfer("NixlConnector")}, {}),
    ({"args": transfer("NixlConnector")}, DISAGGREGATED),
    ({"args": transfer("NixlConnector"), "hardware": "mi300x"}, DISAGGREGATED),
    ({"args": transfer("NixlConnector", kv_buffer_device="cpu")}, DISAGGREGATED),
    ({"args": [*transfer("NixlConnector"), "--enable-extensible-kv-cache"]}, DISAGGREGATED),
]


@pytest.mark.parametrize("launcher", ["0.29.0", "0.35.0", VLLM], indirect=True)
def test_the_sizing_rules_of_init_match_the_release(launcher, tmp_path):
    for engine, load in DEPLOYMENTS:
        _, case = load_cases([write_load(tmp_path, load, engine=engine | {"cache": "guess"})])
        by_the_rules = resolve_deployment(case.deployment, ExtraFlags(), launcher.runtime.vllm)
        with ExitStack() as stack:
            job = launcher.prepare_launch(by_the_rules, None, stack, is_simulated=True)
        assert [hook.problem for hook in job.hooks] == [None], engine
        assert last_flag(job.deployment.flags, MEMORY_FLAG) == last_flag(by_the_rules.flags, MEMORY_FLAG), (
            engine
        )


@pytest.fixture
def simulate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        folder = f"cases-{len(list(tmp_path.iterdir()))}"
        assert cli("init", folder, *arguments).status == 0
        result = cli("simulate", f"--vllm={VLLM}", "--json", "--cases", folder)
        assert result.status == 0, result.out + result.err
        return json.loads(result.out)

    return run


def test_a_utilization_of_95_percent_takes_memory_away(simulate):
    was, now = (simulate("--config", SIZES / name) for name in ("util-none.yaml", "util-95.yaml"))
    lost = [old["cache_tokens"] - new["cache_tokens"] for old, new in zip(was, now, strict=True)]
    assert lost == pytest.approx([0.05 * 79.18 * GIB / 98_304] * 2, abs=64)


def test_decode_context_parallelism_multiplies_the_capacity(simulate):
    (run,) = simulate("--config", SIZES.parent / "fleets/dcp.sh", "--model=deepseek3")
    assert run["cache_tokens"] == pytest.approx(2_444_760, rel=0.001)


def test_a_tiers_size_for_each_rank_counts(simulate):
    for run in simulate("--config", SIZES / "perrank.sh"):
        assert run["tier_tokens"] == pytest.approx(400 * GIB / 98_304, abs=64)


@pytest.mark.parametrize("engine", [VLLM], indirect=True)
def test_a_profile_without_weights_gets_them_from_the_release(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_counting, "cache_dir", tmp_path.joinpath)
    profile = profile_of("nemotron-3-nano")
    stored = replace(profile, weights=None).as_document(tmp_path)
    (model := tmp_path / "stored.profile.yaml").write_text(yaml_text(stored))
    keys = {"cache": "guess", "max_model_len": 4096}
    _, case = load_cases([write_load(tmp_path, {"users": 2}, model=str(model), engine=keys)])
    evidence = engine.simulate(engine.suite.prepared(case, tmp_path))
    assert evidence.target.started_as.weights == profile.weights
    assert evidence.runs[0].fault is None


@pytest.mark.parametrize("engine", [VLLM], indirect=True)
def test_each_gpu_gets_the_defaults_that_the_docs_list(engine, tmp_path):
    rows = re.findall(
        r"^\| `([\w-]+)`.* \| ([\d,]+) \| (\d+) \|$", (CHECKOUT / "docs/concepts/models.md").read_text(), re.M
    )
    listed = {key: (int(chunk.replace(",", "")), int(block)) for key, chunk, block in rows}
    assert list(listed) == list(HARDWARE)
    described = msgspec.to_builtins(HARDWARE["l4"]) | {"name": "A large L4", "memory_gib": 200}
    for gpu, defaults in [*listed.items(), (described, (16_384, 64))]:
        (case,) = load_cases([write_load(tmp_path, {}, model="smollm2", engine={"hardware": gpu})])
        with engine.servers.start_simulator(case) as target:
            assert (target.layout.prefill_chunk, target.layout.block_size) == defaults, gpu


def test_a_gate_sees_a_default_that_kvconform_does_not_know(cli, tmp_path, monkeypatch):
    """The next release takes 76% of the memory, which leaves 2.3 GiB for KV where there were 21."""
    monkeypatch.chdir(tmp_path)
    source = {"generator": "agent", "sessions": 16, "turns": 4, "prefix_tokens": 128, "turn_tokens": 1500}
    keys = {"cache": "guess", "max_model_len": 8192}
    write_load(tmp_path, {"users": 16, "think_s": 5}, source=source, engine=keys)
    only = ("-k", "high")
    assert cli("simulate", f"--vllm={VLLM}", "--repeats=4", "--run-record=old.json", *only).status == 0
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults") / "next_release"))
    edit = {THE_EXTENSIBLE_DEFAULT: THE_EXTENSIBLE_DEFAULT.replace("1.0", "0.76")}
    monkeypatch.setenv("NEXT_RELEASE", json.dumps(edit))
    result = cli("gate", "old.json", VLLM, "--remedy-budget=0", "--shrink-budget=0", *only)
    headline = result.out.partition("\n")[0]
    assert (result.status, "BLOCKED" in headline, "more tokens" in headline) == (1, True, True), result.out
