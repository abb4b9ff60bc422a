"""`init` writes the deployment that it prints. tests/real has the same files on real releases."""

import shutil

import pytest

from kvconform.cases.loading import load_cases
from kvconform.deployments.deployment import Deployment
from kvconform.flags.parsing import last_flag, parse_flags
from kvconform.models.profiles import load_profile
from samples import TRICKY, write_rows

DEPLOYMENTS = TRICKY / "deployments"


@pytest.fixture
def init(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(config, log, *more):
        result = cli("init", "--config", config, "-i", log, *more)
        assert result.status == 0, result.err
        return result.out, load_cases([tmp_path / "cases/own.yaml"])[0]

    return run


@pytest.mark.parametrize(
    ("model", "gpus", "token_bytes"),
    [("qwen30", 1, 98_304), ("qwen30", 4, 24_576), ("qwen30", 8, 24_576), ("deepseek3", 8, 70_272)],
)
def test_a_gpu_holds_its_share_of_the_heads_and_never_less_than_one(model, gpus, token_bytes):
    profile = load_profile(model)
    assert Deployment(profile, flags=parse_flags(f"-tp {gpus}", None)).bytes_per_token_per_gpu == token_bytes
    assert Deployment(profile, tp=gpus).bytes_per_token_per_gpu == token_bytes


def test_the_memory_that_is_written_is_per_gpu(init):
    printed, case = init(DEPLOYMENTS / "tp4.yaml", DEPLOYMENTS / "rotation.jsonl", "--cache-tokens", 4096)
    assert "Cache          4,096 tokens" in printed
    assert last_flag(case.deployment.flags, "--kv-cache-memory-bytes").values == (str(4096 * 24_576),)


@pytest.mark.parametrize("place", ["prod", "."], ids=["beside the config", "where it is run"])
def test_the_configs_template_is_found(init, tmp_path, place):
    (tmp_path / "prod").mkdir()
    shutil.copy(DEPLOYMENTS / "template.yaml", tmp_path / "prod")
    shutil.copy(DEPLOYMENTS / "tools.jinja", tmp_path / place)
    printed, case = init("prod/template.yaml", DEPLOYMENTS / "tool-log.jsonl")
    assert "Served sample  all 6 requests. Their ideal hit rate is 77.8%" in printed
    assert case.deployment.chat_template.samefile(tmp_path / place / "tools.jinja")
    assert str(tmp_path) not in case.path.read_text()


def test_a_length_above_the_profiles_keeps_the_long_requests(init, tmp_path):
    rows = [{"input_length": length, "output_length": 2} for length in (1000, 50_000, 140_000)]
    rows = [row | {"hash_ids": list(range(-(-row["input_length"] // 512)))} for row in rows]
    printed, case = init(DEPLOYMENTS / "long-context.yaml", write_rows(tmp_path / "log.jsonl", rows))
    assert ("Served sample  2 of 3 requests" in printed, case.deployment.longest_request) == (True, 50_176)
