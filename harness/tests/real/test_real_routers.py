"""kvconform's routers against the packages that they restate. Installs those packages."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

from kvconform.tokenization.sources import load_trace
from routed_traffic import plan_of, recorded_run

PACKAGES = ("ai-dynamo-runtime==1.6.1", "vllm-router==0.1.17", "aiohttp", "msgpack", "pyzmq")
WITHOUT_A_NETWORK = ("unshare", "--map-root-user", "--net")
REQUESTS = 2000


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if sys.platform != "linux" or subprocess.run([*WITHOUT_A_NETWORK, "true"], check=False).returncode:
        pytest.skip("other people's routers run only in a network namespace, which this machine refuses")
    folder = tmp_path_factory.mktemp("routers")
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, folder], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", folder, *PACKAGES], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dynamo", {}),
        ("cache_aware", {}),
        ("cache_aware", {"balance_abs_threshold": 2, "cache_threshold": 0.6}),
    ],
    ids=["dynamo", "cache_aware", "cache_aware-tuned"],
)
def test_each_choice_is_the_real_routers_apart_from_ties(python, tmp_path, public_file, name, settings):
    trace = load_trace(public_file("conversation_trace.jsonl", "Mooncake's")).select(np.arange(REQUESTS))
    steps = recorded_run(name, plan_of(trace, tmp_path), **settings)
    (tmp_path / "steps.json").write_text(json.dumps(steps))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    script = Path(__file__).with_name("real_routers.py")
    command = [*WITHOUT_A_NETWORK, python, script, name, tmp_path / "steps.json", *flags]
    env = {"PATH": os.environ["PATH"], "DYN_LOG": "error"}
    choices = json.loads(subprocess.check_output(command, env=env, timeout=300).splitlines()[-1])
    sent = [step for step in steps if step["kind"] == "send"]
    ties = sum(len(step["tied"]) > 1 for step in sent)
    print(f"{ties} ties, and {sum(step['hit'] for step in sent):,} blocks hit")
    assert [
        step["request"] for step, real in zip(sent, choices, strict=True) if real not in step["tied"]
    ] == []
    assert (len(sent), ties < REQUESTS / 20, {step["target"] for step in sent}) == (
        REQUESTS,
        True,
        {0, 1, 2, 3},
    )
