"""Flags and variables mean what they mean to vLLM, and none lets a started server reach beyond loopback."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.cases.loading import load_cases
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.engines.vllm.setup import deployment_arguments
from kvconform.flags import reserved, vocabulary
from kvconform.flags.masking import mask_variables
from kvconform.flags.parsing import parse_flags
from kvconform.models.profiles import load_profile
from kvconform.processes.runtime import Runtime
from kvconform.support.directories import FIXTURES
from kvconform.support.documents import read_json
from kvconform.weightless import confinement
from samples import CHAT, write_case

KNOWN = read_json(FIXTURES / "serve-flags.json")


@pytest.fixture
def served(tmp_path):
    def load(args="", env=(), **keys):
        (case,) = load_cases(
            [write_case(tmp_path, "c", CHAT, engine={"args": args, "env": dict(env)}, **keys)]
        )
        return resolve_deployment(case.deployment, ExtraFlags.parse([], Path()))

    return load


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("--kv-cache-memory 6G", "--kv-cache-memory-bytes=6G"),
        ("--reasoning-parser qwen3", "--reasoning-parser=qwen3"),
        ("--disable-prefix-caching", "--no-enable-prefix-caching"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization=0.5"),
        ("-ep -O3", "--enable-expert-parallel --optimization-level=3"),
        ("-sc.num_speculative_tokens 3", "--speculative-config.num_speculative_tokens=3"),
        ("--max-model 9", "--max-model-len=9"),
        ("--max-num 9", "--max-num=9"),
        ("--enable-prefix-caching org/m", "--model=org/m --enable-prefix-caching"),
        ("--seed -1 org/m", "--model=org/m --seed=-1"),
        ("--served-model-name a b", "--served-model-name a b"),
    ],
)
def test_a_flag_is_read_as_vllms_parser_reads_it(written, meant):
    assert " ".join(word for flag in parse_flags(written, None) for word in flag.words) == meant


def test_a_release_gets_each_flag_as_it_was_written_and_is_asked_about_short_ones(served, tmp_path):
    found = served("--kv-cache-memory 6G -ep --reasoning-parser qwen3")
    assert sorted(deployment_arguments(found, tmp_path)) == [
        "--kv-cache-memory=6G",
        "--reasoning-parser=qwen3",
        "-ep",
    ]
    assert found.abbreviations == ("--kv-cache-memory",)


def test_no_spelling_of_a_reserved_flag_reaches_a_server(served):
    spellings = [
        *reserved.ALWAYS_RESERVED,
        *(one for one, name in KNOWN["aliases"].items() if name in reserved.ALWAYS_RESERVED),
    ]
    line = " ".join(one + " x" * (vocabulary.max_values(vocabulary.full_name(one)) != 0) for one in spellings)
    assert {"-dpa", "-dpb", "-dpp", "--grpc-port", "--model-share-config"} <= set(spellings)
    assert served(line).flags == ()


def test_every_known_flag_that_names_an_address_is_reserved():
    endings = ("-address", "-addr", "-port", "-host", "-endpoint", "-url", "-ip")
    assert {name for name in KNOWN["others"] if name.endswith(endings)} <= reserved.ALWAYS_RESERVED.keys()


@pytest.mark.parametrize(
    ("event", "is_refused"),
    [
        ("'socket.connect', socket.socket(), ('127.0.0.1', 9)", False),
        ("'socket.connect', socket.socket(socket.AF_UNIX), 'a/path'", False),
        ("'socket.getaddrinfo', 'localhost', 9, 0, 0, 0", False),
        ("'socket.connect', socket.socket(), ('192.0.2.1', 9)", True),
        ("'socket.sendto', socket.socket(), ('192.0.2.1', 9)", True),
        ("'socket.getaddrinfo', 'cache.invalid', 9, 0, 0, 0", True),
    ],
)
def test_a_server_that_kvconform_starts_may_call_only_loopback(event, is_refused):
    """The events are raised by hand, so that nothing is sent even if the guard fails."""
    code = (
        "import socket, sys; from kvconform.weightless import confinement; confinement.stay_on_loopback(); "
    )
    done = subprocess.run([sys.executable, "-c", f"{code}sys.audit({event})"], capture_output=True, text=True)
    assert (bool(done.returncode), "beyond loopback" in done.stderr) == (is_refused, is_refused)


@pytest.mark.parametrize(
    ("address", "is_refused"),
    [
        ("ipc:///a/b", False),
        ("tcp://127.0.0.1:9", False),
        ("tcp://[::1]:9", False),
        ("tcp://*:9", True),
        ("tcp://0.0.0.0:9", True),
    ],
)
def test_zeromq_may_take_only_loopback(address, is_refused):
    reached = []
    with pytest.raises(PermissionError) if is_refused else nullcontext():
        confinement._guard_zmq_method(lambda _, one: reached.append(one), "listen")(None, address)
    assert reached == [address] * (not is_refused)


def test_what_needs_a_gpu_is_turned_off_with_a_note(served):
    found = served(
        """--enable-extensible-kv-cache -sc '{"method": "mtp", "enable_adaptive_verification": true}'"""
    )
    assert [flag.values for flag in found.flags] == [
        ('{"method": "mtp", "enable_adaptive_verification": false}',)
    ]
    assert len(found.notes) == 2


@pytest.mark.parametrize(("gpus", "tokens"), [(1, 436_906), (4, 436_906), (8, 218_453)])
def test_a_tier_holds_each_ranks_copy(served, gpus, tokens):
    for found in (served(f"-tp {gpus} --kv-offloading-size 40"), served("--kv-offloading-size 40", tp=gpus)):
        assert (found.tier_tokens, found.gpus) == (tokens, gpus)
    assert (
        served(f"-tp {gpus} --kv-offloading-size 1 --kv-cache-memory 40G").cache_tokens
        == 40 * 2**30 * min(gpus, 4) // 98_304
    )


@pytest.mark.parametrize(
    ("quantization", "args", "head_bytes"),
    [
        (None, "--kv-cache-dtype nvfp4", 144),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}, "", 256),
        ({"producer": {"name": "modelopt"}, "quantization": {"kv_cache_quant_algo": "NVFP4"}}, "", 144),
        (
            {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
            "",
            256,
        ),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}, "--kv-cache-dtype bfloat16", 512),
        ({"quant_method": "fp8"}, "", 512),
    ],
)
def test_a_checkpoints_kv_type_counts_unless_a_flag_names_one(quantization, args, head_bytes):
    profile = load_profile("qwen30")
    profile = replace(profile, config=profile.config | {"quantization_config": quantization})
    assert Deployment(profile, flags=parse_flags(args, None)).bytes_per_token == 48 * 4 * head_bytes


def test_a_variable_is_stated_or_named_as_inherited_and_never_a_secret(served, monkeypatch, tmp_path):
    for name in ("VLLM_BATCH_INVARIANT", "LMCACHE_CHUNK_SIZE", "VLLM_API_KEY", "VLLM_DP_MASTER_IP"):
        monkeypatch.setenv(name, "4711" if "KEY" in name else "1")
    stated = {
        "LMCACHE_CHUNK_SIZE": 128,
        "VLLM_MLA_DISABLE": True,
        "VLLM_ODD_MODE": "hunter",
        "LMCACHE_REMOTE_URL": "x",
        "LD_PRELOAD": "x",
    }
    found = served(env=stated)
    assert mask_variables(found.env) == {
        "LMCACHE_CHUNK_SIZE": "128",
        "VLLM_BATCH_INVARIANT": "1",
        "VLLM_MLA_DISABLE": "1",
        "VLLM_ODD_MODE": "[masked]",
    }
    assert [note.split(",")[0].split(".")[0] for note in found.notes] == [
        *("LD_PRELOAD is left out", "LMCACHE_REMOTE_URL is left out"),
        "VLLM_BATCH_INVARIANT is inherited from this shell",
    ]
    assert "VLLM_BATCH_INVARIANT" not in Runtime(Path("python"), "1", None, tmp_path, 1).environment(0)


@pytest.mark.parametrize(
    ("args", "env", "part"),
    [
        ("", {"VLLM_USE_RUST_FRONTEND": 1}, "the Rust frontend"),
        ("--kv-transfer-config.kv_connector MooncakeConnector", {}, "MooncakeConnector"),
    ],
)
def test_what_cannot_be_run_is_named_as_not_covered(served, args, env, part):
    found = served(args, env)
    assert (found.uncovered, found.flags, found.env) == ((part,), (), ())
