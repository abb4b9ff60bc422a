"""Gates under load that once gave a wrong verdict, on real releases. Installs engines."""

import re
import shutil

import pytest

from samples import TRICKY


@pytest.fixture(autouse=True)
def _beside_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TRICKY / "verdicts", tmp_path / "team"))


@pytest.fixture
def gate(cli):
    def run(*arguments):
        result = cli("gate", *arguments)
        print(result.out)
        assert result.out, result.err
        return result.status, result.out.partition("\n")[0], " ".join(result.out.split())

    return run


@pytest.fixture
def busy(cli):
    assert cli("init", "--config=12g.yaml", "-i", "busy.jsonl").status == 0


@pytest.mark.usefixtures("busy")
def test_a_third_of_the_cache_blocks(gate):
    status, headline, text = gate("12g.yaml", "4g.yaml")
    assert (status, "prefills 64% more tokens" in headline, "Hit rate 39.2% 0.0%" in text) == (1, True, True)
    assert "Cause: --kv-cache-memory-bytes changed" in text


@pytest.mark.usefixtures("busy")
def test_caching_turned_off_blocks_under_load(gate):
    status, headline, text = gate(
        "0.36.0", "0.36.0", "-k", "own-load", "--new-arg=--no-enable-prefix-caching"
    )
    assert (status, "prefills 64% more tokens" in headline) == (1, True)
    assert "Fix: add --enable-prefix-caching." in text


@pytest.mark.usefixtures("busy")
def test_the_newest_release_passes_under_load(gate):
    status, headline, _ = gate("0.35.0", "0.36.0", "-k", "own-load")
    assert (status, headline.endswith("than 0.35.0 on your traffic.") or "exactly" in headline) == (0, True)


@pytest.mark.usefixtures("busy")
def test_a_second_replica_prefills_more_and_answers_sooner(gate):
    _, headline, text = gate("12g.yaml", "12g-two-replicas.yaml")
    assert ("prefills 21% more tokens" in headline, "the number of replicas changed from 1 to 2" in text) == (
        True,
        True,
    )
    assert re.search(r"TTFT p90, modelled \S+ s \S+ s -\d", text)


def test_a_sliding_window_model_loses_hits_in_0_29(gate):
    status, _, text = gate("0.28.0", "0.29.0", "--cases=gptoss-busy.yaml")
    assert (status, "Hit rate 39.2% 26.1%" in text) == (1, True)
    assert "Fix: add --prefix-cache-retention-interval None." in text
    assert re.search(r"Misses: state_not_kept grew by [\d,]+ tokens \(no attention window was kept", text)


def test_a_loss_on_a_noisy_load_blocks(gate):
    sizes = "--old-arg=--kv-cache-memory-bytes=4G", "--new-arg=--kv-cache-memory-bytes=3200M"
    status, headline, _ = gate("0.36.0", "0.36.0", "--cases=noisy.yaml", *sizes)
    assert (status, "prefills 23% more tokens" in headline) == (1, True)


def test_the_new_files_size_wins_and_its_scheduler_is_not_covered(cli, gate):
    assert cli("init", "--config=unsized.yaml", "--cache-tokens=800000").status == 0
    _, _, text = gate("unsized.yaml", "unsized-then-256m.yaml", "-k", "own-load", "--remedy-budget=0")
    assert "5,440 tokens of cache per replica" in text
    assert "Not covered: --scheduler-cls." in text


def test_an_upgrade_that_helps_the_users_traffic_passes_although_the_starter_cases_lose(
    cli, gate, public_file
):
    weka = public_file("trace_0291.json", "WEKA's").parent
    assert cli("init", "--config=coder.yaml", "--model=qwen3next", "-i", weka).status == 0
    status, headline, text = gate("0.29.0", "0.36.0")
    assert (status, "fewer tokens than 0.29.0 on your traffic" in headline) == (0, True)
    assert re.search(r"Fixed by this upgrade: vLLM 0.29.0 fails \S+ under fault injection .*died", text)
    assert "the CPU tier served no tokens" in text
    assert "does not block. Cause: the default of --block-size changed from 544 to 576." in text


def test_a_plugin_that_a_deployment_file_names_is_not_run(cli, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = f"structured-outputs-config: {{reasoning_parser: qwen3, reasoning_parser_plugin: {plugin}}}"
    (tmp_path / "serve.yaml").write_text(f"{config}\nkv-cache-memory-bytes: 12G\nfingerprint-mode: none")
    assert cli("init", "--config", tmp_path / "serve.yaml").status == 0
    result = cli("simulate", "--vllm=0.36.0")
    assert (result.status, (tmp_path / "ran").exists()) == (0, False), result.out
    assert "Not covered: --structured-outputs-config.reasoning_parser_plugin" in result.out


@pytest.mark.parametrize(
    ("flag", "status"), [("mm-hasher-algorithm: sha256", 0), ("fingerprint-value: os", 2)]
)
def test_a_flags_value_reaches_the_release_only_as_one_of_its_choices(cli, tmp_path, flag, status):
    (tmp_path / "serve.yaml").write_text(f"{flag}\nkv-cache-memory-bytes: 12G\ntool-strict-level: auto")
    assert cli("init", "--config", tmp_path / "serve.yaml").status == 0
    result = cli("simulate", "--vllm=0.36.0")
    assert (result.status, "could name code or a file" in result.out) == (status, bool(status)), result.out
