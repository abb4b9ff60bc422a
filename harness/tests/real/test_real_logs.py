"""Logs that a real vLLM and a real LiteLLM write. Installs both."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import requests
from uv import find_uv_bin

from kvconform import estimate
from kvconform.deployments.deployment import Deployment
from kvconform.engines.choice import EngineChoice
from kvconform.engines.vllm.launch import standalone_server
from kvconform.flags.parsing import parse_flags
from kvconform.models.profiles import load_profile
from kvconform.models.templates import template_file
from kvconform.processes import runtime
from kvconform.processes.process import LOOPBACK, SupervisedProcess, reserved_port
from kvconform.support.waiting import wait_until
from kvconform.support.yaml_files import read_yaml, yaml_text
from kvconform.tokenization import anthropic, responses
from kvconform.tokenization.prompts import RequestEncoder
from kvconform.tokenization.sources import TraceSource
from kvconform.traces.readers.options import ReadOptions
from samples import write_rows
from test_text_sources import BODIES, LOG
from test_trace_dialects import read

VLLM, LITELLM = "0.36.0", "litellm[proxy]==1.108.22"
BLOCKS, LENGTH = 4000, 14_336
FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--enable-log-requests"]
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
CONVERTED = {"chat": dict, "messages": anthropic.as_messages, "responses": responses.as_responses}
pytestmark = pytest.mark.filterwarnings("ignore::kvconform.InputWarning")


@pytest.fixture(scope="module")
def server(qwen):
    stores = (("VLLM_ENABLE_RESPONSES_API_STORE", "1"),)
    flags, profile = parse_flags(FLAGS, None), load_profile("qwen3chat")
    deployment = Deployment(profile, 16, BLOCKS, LENGTH, flags=flags, env=stores, uses_chat=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(runtime._QUIET_AND_LOCAL, "VLLM_LOGGING_LEVEL", "DEBUG")
        with standalone_server(EngineChoice(VLLM), deployment, qwen) as started:
            yield started


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    """Start LiteLLM in front of the server, and yield its URL and the path of its log."""
    folder, uv = tmp_path_factory.mktemp("litellm"), find_uv_bin()
    subprocess.run([uv, "venv", "--python", sys.executable, folder / "env"], check=True)
    subprocess.run([uv, "pip", "install", "--python", folder / "env", LITELLM], check=True)
    shutil.copy(Path(__file__).with_name("litellm_log.py"), folder)
    backend = {"model": "hosted_vllm/qwen3chat", "api_base": f"{server.client.url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "qwen3chat", "litellm_params": backend}],
        "litellm_settings": {"callbacks": "litellm_log.log", "telemetry": False},
        "general_settings": {"master_key": "sk-s3cret-0123456789abcdef0123456789abcdef"},
    }
    (folder / "config.yaml").write_text(yaml_text(config))
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    with reserved_port() as port:
        command = [
            str(folder / "env/bin/litellm"),
            "--config=config.yaml",
            f"--host={LOOPBACK}",
            f"--port={port}",
        ]
        process = SupervisedProcess(
            "LiteLLM", command, offline | {"PATH": os.defpath}, folder / "out", folder=folder
        )
        try:
            process.wait_ready(lambda: "Uvicorn running" in process.log.read_text(), 180)
            yield f"http://{LOOPBACK}:{port}", folder / "litellm.jsonl"
        finally:
            process.stop()
    shutil.rmtree(folder / "env")


def encoded(qwen, path):
    source = TraceSource([path], ReadOptions(), RequestEncoder(lambda: qwen))
    return list(source.encoder.encode(source.reader().entries()))


def send(server, url, api, body, reply):
    """Send a request, and return the response's text and the prompt tokens that the worker got."""
    (server.playback / "reply.json").write_text(json.dumps(reply.tolist()))
    limit = {"max_output_tokens" if api == "responses" else "max_tokens": 1024}
    key = {"Authorization": "Bearer sk-s3cret-0123456789abcdef0123456789abcdef"}
    answer = requests.post(
        url + PATHS[api], json=body | limit | {"model": "qwen3chat"}, headers=key, timeout=60
    )
    assert answer.ok, answer.text
    return answer.text, json.loads((server.playback / "prompt.json").read_text())


def logged_by(gateway, tmp_path, count):
    _, log = gateway
    assert wait_until(lambda: log.exists() and log.read_text().count("\n") == count, 30)
    return log.rename(tmp_path / "litellm.jsonl")


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_proxys_pairs_and_vllms_own_log_give_the_tokens_that_it_got(
    server, qwen, tmp_path, api, is_streamed
):
    calls, rows, served = encoded(qwen, write_rows(tmp_path / "sent.jsonl", LOG)), [], []
    offset = server.log.stat().st_size
    for one in calls:
        body = CONVERTED[api](one.text.body) | {"stream": is_streamed, "cache_salt": tmp_path.name}
        body |= {"stream_options": {"include_usage": True}} if is_streamed and api == "chat" else {}
        answer, tokens = send(server, server.client.url, api, body, one.reply)
        rows.append({"url": PATHS[api], "request": body, "response": answer})
        served.append(tokens)
    (vllm_log := tmp_path / "vllm.log").write_bytes(server.log.read_bytes()[offset:])
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    for path in (pairs, vllm_log):
        assert [one.prompt.tolist() for one in encoded(qwen, path)] == served, path.name
    assert [one.reply.tolist() for one in encoded(qwen, pairs)] == [one.reply.tolist() for one in calls]
    trace, _ = read(pairs, tokenizer="qwen3chat")
    assert trace.logged.lengths.tolist() == list(map(len, served))
    assert trace.logged.hits.tolist() == estimate(trace, vllm=VLLM, block_size=16).per_request


def test_a_stored_conversation_with_tools_has_the_servers_tokens(server, qwen, tmp_path):
    calls, rows, served = encoded(qwen, write_rows(tmp_path / "sent.jsonl", LOG)), [], []
    for one in calls:
        system, *messages = one.text.body["messages"]
        body = responses.as_responses(one.text.body | {"messages": messages[-1:]}) | {
            "instructions": system["content"]
        }
        body |= {"previous_response_id": rows[-1]["response"]["id"]} if messages[1:] else {}
        answer, tokens = send(server, server.client.url, "responses", body, one.reply)
        rows.append({"request": body, "response": json.loads(answer)})
        served.append(tokens)
    assert any(item["type"] == "function_call" for row in rows for item in row["response"]["output"])
    assert [one.prompt.tolist() for one in encoded(qwen, write_rows(tmp_path / "log.jsonl", rows))] == served


@pytest.mark.parametrize("api", PATHS)
def test_litellm_logs_each_api_and_its_salt(server, gateway, qwen, tmp_path, api):
    calls = encoded(qwen, write_rows(tmp_path / "sent.jsonl", LOG))
    for number, one in enumerate(calls):
        body = CONVERTED[api](one.text.body) | {"extra_body": {"cache_salt": f"{api}{number % 2}"}}
        send(server, gateway[0], api, body, one.reply)
    trace, _ = read(logged_by(gateway, tmp_path, len(BODIES)), tokenizer="qwen3chat")
    assert trace.input_lengths.tolist() == trace.logged.lengths.tolist()
    assert estimate(trace, vllm=VLLM, block_size=16).per_request == trace.logged.hits.tolist()


def test_litellms_log_of_tau_bench_agrees_to_the_token(cli, server, gateway, qwen, tmp_path, tau_bench):
    calls = encoded(qwen, tau_bench)
    # Twelve conversations at a time are interleaved, so that a smaller cache loses hits.
    sessions = np.unique([one.entry.session for one in calls], return_inverse=True)[1]
    order = np.lexsort(([len(one.text.body["messages"]) for one in calls], sessions // 12))
    calls = [calls[place] for place in order]
    server.reset()
    for one in calls:
        send(server, gateway[0], "chat", one.text.body | {"user": "customer7"}, one.reply)
    log = logged_by(gateway, tmp_path, len(calls))
    payloads = [json.loads(line) | {"request": None} for line in log.read_text().splitlines()]
    for path in (log, write_rows(tmp_path / "payloads.jsonl", payloads)):
        assert [one.prompt.tolist() for one in encoded(qwen, path)] == [one.prompt.tolist() for one in calls]

    def outputs(name, *options, blocks=BLOCKS):
        sizes = ["--block-size=16", f"--num-gpu-blocks-override={blocks}", f"--max-model-len={LENGTH}"]
        flags = [f"--vllm-arg={one}" for one in sizes]
        first = cli("init", tmp_path / name, "-i", log, "--model=qwen3chat", *flags, *options)
        case = tmp_path / name / "own-load.yaml"
        # A weightless server takes next to no time for a step, so the requests did not overlap.
        speed = {"step_ms": 0.01, "decode_ms": 0, "prefill_ms": 0}
        case.write_text(yaml_text(read_yaml(case) | {"load": {"speed": speed}}))
        second = cli("gate", VLLM, VLLM, case, "--repeats=1", "--out", tmp_path / name / "out")
        written = "".join(path.read_text() for path in (tmp_path / name / "out").iterdir() if path.is_file())
        assert not any(word in written + second.out for word in ("s3cret", "customer7", "reservation"))
        print(*first.out.splitlines()[2:4], *second.out.splitlines()[:4], sep="\n")
        return first.out, second.out

    for text in outputs("right"):
        assert "kvconform's prompt lengths equal your log's in 344 of 344" in text
        assert "They agree, with identical hits in 344 of 344" in text
    wrong = template_file(qwen).read_text().replace("# Tools", "# The tools that you have")
    (template := tmp_path / "wrong.jinja").write_text(wrong)
    for text in outputs("template", "--chat-template", template):
        assert "The likely cause is another chat template" in text
    for text in outputs("quarter", blocks=BLOCKS // 4):
        assert "They do not agree. The likely cause is the cache's size" in text
