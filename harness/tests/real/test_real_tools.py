"""The real benchmark tools run the commands that gen-dataset prints. Installs each from PyPI."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from kvconform import estimate
from kvconform.deployments.deployment import Deployment
from kvconform.engines.choice import EngineChoice
from kvconform.engines.logs import read_log
from kvconform.engines.vllm.launch import standalone_server
from kvconform.models.profiles import load_profile
from kvconform.traces.generators import chat
from kvconform.traces.writer import write_mooncake

VLLM = "0.35.0"
REQUIREMENTS = {"vllm": f"vllm[bench]=={VLLM}", "aiperf": "aiperf==0.13.0", "guidellm": "guidellm==0.8.1"}


@pytest.fixture(scope="module")
def server(qwen):
    deployment = Deployment(load_profile("qwen30"), block_size=16)
    with standalone_server(EngineChoice(VLLM), deployment, qwen) as started:
        yield started


@pytest.fixture
def tool_folder(tool, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([find_uv_bin(), "venv", "--python", sys.executable, environment], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "--python", environment, REQUIREMENTS[tool]], check=True)
    yield environment / "bin"
    shutil.rmtree(environment)


@pytest.mark.parametrize("tool", ["vllm", "aiperf", "guidellm"])
def test_a_tool_gets_the_estimated_hits(cli, server, tmp_path, tool, tool_folder):
    trace = chat(seed=7)
    write_mooncake(tmp_path / "trace.jsonl", trace)
    target = ("--url", server.client.url, "--served-model", server.model)
    written = cli(
        "gen-dataset",
        "-i",
        tmp_path / "trace.jsonl",
        "--tokenizer=qwen30",
        "--format",
        tool,
        "-o",
        tmp_path / "dataset.jsonl",
        *target,
    )
    program, *arguments = shlex.split(written.out.splitlines()[-1])
    server.reset()
    before, offset = server.client.metrics(), server.log.stat().st_size

    quiet = {
        "HF_ENDPOINT": server.client.url,  # keeps look-ups on loopback; HF_HUB_OFFLINE breaks aiperf
        "HF_HOME": str(tmp_path / "hub"),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    subprocess.run(
        [Path(tool_folder, program), *arguments],
        cwd=tmp_path,
        env=os.environ | quiet,
        check=True,
        timeout=600,
    )

    starts = read_log(server.log, offset).first_starts()
    assert sorted(start.prompt_tokens for start in starts) == sorted(trace.input_lengths)
    assert (
        server.client.metrics().since(before)["hits"] == estimate(trace, vllm=VLLM, block_size=16).hit_tokens
    )
