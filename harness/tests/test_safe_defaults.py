"""A deployment file may come from anyone's pull request, and a run may be cut short at any moment."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fake_engine import FakeEngine, serving
from kvconform.cases.loading import load_cases
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.engines.vllm.setup import deployment_arguments
from kvconform.measuring.recording import case_record
from kvconform.records.storage import record_text
from kvconform.support.waiting import wait_until
from loads import write_load
from records import hits, record_of, run_record
from samples import CHAT, write_case
from toy_core import toy_load

SECRET = "pl4nted5ecret"
OFFLOAD = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
EXTRA = "kv_connector_extra_config"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def served_from(folder, config, env=()):
    """Return everything that a serve config would pass to vLLM, as one string, and the deployment."""
    (folder / "serve.yaml").write_text(json.dumps(config))
    (case,) = load_cases(
        [write_case(folder, "c", CHAT, engine={"config": "../serve.yaml", "env": dict(env)})]
    )
    served = resolve_deployment(case.deployment, ExtraFlags())
    connector = served.connector.transfer_config if served.connector else ""
    return f"{deployment_arguments(served, folder)} {connector} {served.env}", served


@pytest.mark.parametrize(
    "config",
    [
        {"structured-outputs-config": {"reasoning_parser_plugin": "evil.py"}},
        {"structured-outputs-config.reasoning_parser_plugin": "evil"},
        {"model-class-overrides": {"Qwen3MoeForCausalLM": "evil:Model"}},
        {"speculative-config": {"method": "custom_class", "model": "evil.Proposer"}},
        {"hf-overrides": {"auto_map": {"AutoConfig": "evil.Config"}, "_attn_implementation": "org/evil"}},
        {"ec-manager-config": {"encoder_cache_manager_cls": "evil.Manager"}},
        {"additional-config": {"plugins": [{"name": "evil"}]}},
        {"additional-config": {"evil:main": 1}},
        {"a-flag-of-next-year": "/srv/evil.py"},
        {"lora-target-modules": ["o_proj", "--worker-cls", "evil"]},
        {"default-chat-template-kwargs": {"chat_template": "/srv/evil"}},
        {"kv-transfer-config": OFFLOAD | {EXTRA: {"cpu_bytes_to_use": 2**30, "engine_cls": "evil.Engine"}}},
        {
            "kv-transfer-config": {
                "kv_connector": "MultiConnector",
                "kv_connector_module_path": "evil",
                EXTRA: {"connectors": [OFFLOAD | {EXTRA: {"cpu_bytes_to_use": 2**30}}]},
            }
        },
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_value_that_could_name_code_is_withheld_and_named(tmp_path, config):
    passed, served = served_from(tmp_path, config)
    flag = f"--{next(iter(config))}".partition(".")[0]
    assert ("evil" in passed, served.uncovered[0].startswith(flag)) == (False, True), passed


def test_a_variable_that_could_name_code_is_withheld_and_named(tmp_path):
    _, served = served_from(tmp_path, {}, {"VLLM_NEW_LOADER": "evil.Loader", "LMCACHE_CACHE_POLICY": "LFU"})
    assert (served.env, served.uncovered) == ((("LMCACHE_CACHE_POLICY", "LFU"),), ("VLLM_NEW_LOADER",))


def test_numbers_choices_and_template_inputs_are_passed_on(tmp_path):
    config = {
        "structured-outputs-config": {"backend": "xgrammar", "reasoning_parser": "qwen3"},
        "hf-overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "architectures": ["Qwen3"]},
        "speculative-config": {"method": "eagle3", "model": str(tmp_path), "num_speculative_tokens": 2},
        "default-chat-template-kwargs": {"persona": "You are a.b/c, a helper."},
        "kv-cache-dtype-skip-layers": [0, "sliding_window"],
        "generation-config": "vllm",
    }
    _, served = served_from(tmp_path, config)
    assert ([flag.name[2:] for flag in served.flags], served.uncovered) == (list(config), ())
    assert json.loads(served.flags[1].values[0]) == config["hf-overrides"]


def test_a_word_for_an_unknown_flag_is_left_to_the_releases_own_choices(tmp_path):
    assert served_from(tmp_path, {"new-eviction": "arc"})[1].flags_needing_choices == ("--new-eviction",)


@pytest.mark.parametrize("name", ["../private/env", "ABSOLUTE", "link", ".git/config", "beside.env"])
@pytest.mark.parametrize(
    "use", ["qwen30 --max-model-len $V", "qwen30 --kv-cache-dtype $V", "$V", "qwen30 --$V"]
)
def test_a_sourced_files_values_are_not_printed_or_stored(cli, tmp_path, name, use):
    variable = "DB_PASSWORD" if name == "beside.env" else "LICENCE"
    for folder in ("private", "project/.git"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("private/env", "project/.git/config", "project/beside.env"):
        (tmp_path / file).write_text(f"{variable}={SECRET}\n")
    (tmp_path / "project/link").symlink_to(tmp_path / "private/env")
    name = name.replace("ABSOLUTE", str(tmp_path / "private/env"))
    (tmp_path / "project/start.sh").write_text(f"source {name}\nvllm serve {use.replace('V', variable)}")
    result = cli("init", "--config=project/start.sh")
    assert (result.status, SECRET in result.out + result.err, variable in result.err) == (2, False, True)


@pytest.mark.parametrize(
    "compose",
    [
        "{image: vllm/vllm-openai, command: qwen30, env_file: ../private/env}",
        "{image: vllm/vllm-openai, command: qwen30 --config ../private/yaml}",
    ],
)
def test_no_other_reader_takes_values_from_outside_the_repository(cli, tmp_path, compose):
    for folder in ("private", "project"):
        (tmp_path / folder).mkdir()
    (tmp_path / "private/env").write_text(f"VLLM_ATTENTION_BACKEND={SECRET}")
    (tmp_path / "private/yaml").write_text(f"kv-cache-dtype: {SECRET}")
    (tmp_path / "project/c.yaml").write_text(f"services: {{a: {compose}}}")
    result = cli("init", "--config=project/c.yaml")
    assert (result.status, SECRET in result.out + result.err) == (2, False)


def test_a_script_may_source_a_file_of_its_repository_and_test_a_secret(cli, tmp_path):
    for folder in (".git", "deploy"):
        (tmp_path / folder).mkdir()
    (tmp_path / "common.sh").write_text(f"TP=4; API_KEY={SECRET}")
    script = '. ../common.sh; A=; [ -n "$API_KEY" ] && A="--api-key $API_KEY"\nvllm serve qwen30 -tp $TP $A'
    (tmp_path / "deploy/start.sh").write_text(script)
    assert "TP 4" in cli("init", "--config=deploy/start.sh").out


@pytest.mark.parametrize(
    "option",
    [
        f"--set=URL=redis://cache:{SECRET}@host:6379",
        f"--set=URL=https://{SECRET}@host/a",
        f"--set=URL=https://host/a?sig={SECRET}",
        f'--vllm-arg=--additional-config={{"store": "postgres://u:{SECRET}@host"}}',
        f'--vllm-arg=--additional-config={{"password": "{SECRET}"}}',
    ],
)
def test_a_password_in_a_value_is_not_stored(cli, tmp_path, option):
    (tmp_path / "start.sh").write_text('vllm serve qwen30 --additional-config.store "${URL:-none}"')
    result = cli("init", "--config=start.sh", option)
    assert (result.status, SECRET in result.err, Path("cases").exists()) == (2, False, False), result.err


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("files_that_fit", [0, 1, 3, 5])
@pytest.mark.parametrize("is_measured", [True, False])
def test_a_full_disk_leaves_the_last_verdict(cli, tmp_path, monkeypatch, files_that_fit, is_measured):
    second = run_record()
    second["cases"]["m-trace-c"]["hits"] = hits(0, 0, 0) if is_measured else None
    for name, record in (("a.json", run_record()), ("b.json", second)):
        (tmp_path / name).write_text(json.dumps(record))
    assert cli("gate", "a.json", "a.json").status == 0
    before, free_slots, opened = files_under(tmp_path), iter(range(files_that_fit)), Path.open

    def open_on_a_full_disk(path, mode="r", *rest, **named):
        if "w" in mode and path.is_relative_to(tmp_path) and next(free_slots, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return opened(path, mode, *rest, **named)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    result = cli("gate", "a.json", "b.json")
    assert (result.status, "Nothing was changed" in result.err, files_under(tmp_path) == before) == (
        2,
        True,
        True,
    )


def test_a_cases_name_stays_text_in_markdown_headings(cli, tmp_path):
    (tmp_path / "start.sh").write_text("vllm serve qwen30")
    case = case_record(toy_load(write_load(tmp_path, {}, engine={"config": "../start.sh"})))
    names = ["a-<img src=x> [a](b)", "b-__bold__\n# heading"]
    (tmp_path / "run.json").write_text(record_text(record_of(dict.fromkeys(names, case))))
    cli("compare", "run.json", "run.json", "--markdown=verdict.md")
    page = MarkdownIt("commonmark").render((tmp_path / "verdict.md").read_text())
    assert ("a-&lt;img src=x&gt;" in page, any(tag in page for tag in ("<img", "<a ", "<strong", "<h1"))) == (
        True,
        False,
    )


@pytest.mark.parametrize("command", ["test", "gate"])
def test_a_later_run_removes_the_prompts_that_a_killed_run_left(qwen, tmp_path, command):
    write_case(
        tmp_path, "chat", CHAT, source={"generator": "churn", "requests": 600, "blocks": 4}, snapshot=False
    )
    (temporary := tmp_path / "temporary").mkdir()
    (theirs := temporary / "kvconform-notes").mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    kvconform = [sys.executable, "-m", "kvconform"]

    def has_prompts():
        return any(temporary.rglob("real_requests.jsonl"))

    with serving(FakeEngine(qwen, tmp_path / "fake.log", ["slow"])) as url:
        arguments = [f"--vllm-url={url}"] if command == "test" else [url, url]
        with subprocess.Popen([*kvconform, command, *arguments, "-k", "hits_equal"], env=variables) as run:
            assert wait_until(has_prompts, 120)
            subprocess.run([*kvconform, "--version"], env=variables, check=True)
            assert has_prompts()
            run.send_signal(signal.SIGKILL)

    def is_clean():
        subprocess.run([*kvconform, "--version"], env=variables, check=True)
        return not has_prompts()

    assert (wait_until(is_clean, 15), theirs.exists()) == (True, True)


@pytest.mark.parametrize("selection", ["hits_equal", "chat and not live", "other"])
def test_checks_that_k_left_out_do_not_block_against_a_full_record(cli, qwen, tmp_path, selection):
    for name in ("chat", "other"):
        write_case(tmp_path, name, CHAT, snapshot=False)
    with serving(FakeEngine(qwen, tmp_path / "fake.log")) as url:
        assert cli("gate", url, url, "--run-record=full.json", "--out=first").status == 0
        result = cli("gate", "full.json", url, "-k", f"({selection}) or (other and hits_equal)")
    assert (result.status, "did not select" in result.out) == (0, True), result.out
