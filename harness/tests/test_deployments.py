"""A case's serve flags: how they are read, and which reach a weightless server."""

from pathlib import Path

import pytest

from kvconform import InputError
from kvconform.cases.loading import load_cases
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.flags.masking import mask_flag
from kvconform.flags.parsing import Flag, parse_flags
from kvconform.measuring.probes import probe_deployment
from kvconform.models.profiles import load_profile
from samples import CHAT, write_case


@pytest.fixture
def served(tmp_path):
    """Return a function that gives the server's arguments and the notes for a case's `engine` key."""

    def load(engine, config="", extra=()):
        path = write_case(tmp_path, "c", CHAT, engine=engine)
        path.with_name("prod.yaml").write_bytes(config.encode())
        (case,) = load_cases([path.parent if "config" in engine else path])
        stated = resolve_deployment(case.deployment, ExtraFlags.parse(extra, path.parent))
        return sorted(word for flag in stated.flags for word in flag.words), [
            *case.deployment.notes,
            *stated.notes,
        ]

    return load


@pytest.mark.parametrize(
    ("engine", "config"),
    [
        ({"args": ["--kv-cache-dtype", "fp8", "--block-size", 32, "--max-model-len", "2K"]}, ""),
        ({"args": ["--kv_cache_dtype fp8", "--block-size=32", "--max-model-l=2048"]}, ""),
        ({"args": "vllm serve \\\n --kv-cache-dtype 'fp8' --block-size 32", "max_model_len": 2048}, ""),
        ({"config": "prod.yaml"}, "\ufeffkv_cache_dtype: fp8\r\nblock-size: 32\r\nmax-model-len: 2048\r\n"),
        (
            {"config": "prod.yaml", "args": "--block-size 32"},
            "{kv-cache-dtype: fp8, block-size: 8, max-model-len: 2K}",
        ),
        (
            {"args": "--config prod.yaml --block-size 32"},
            "{kv-cache-dtype: fp8, max-model-len: 2048, seed: null}",
        ),
    ],
    ids=["list", "spellings", "pasted", "config", "args win", "config in args"],
)
def test_flags_as_people_write_them(served, engine, config):
    assert served(engine, config) == (["--block-size=32", "--kv-cache-dtype=fp8", "--max-model-len=2048"], [])


def test_flags_that_kvconform_reserves_are_overridden_with_a_note(served):
    args = (
        "Qwen/Qwen3 --host 0.0.0.0 --port 1 --scheduler-cls a.B --distributed-executor-backend ray --seed 1"
    )
    words, notes = served(
        {"args": f"{args} --api-key s3cret --enforce-eager --block-size 8", "block_size": 32}
    )
    assert words == ["--block-size=32", "--seed=1"]
    assert [note.partition(" is overridden")[0][2:] for note in notes] == [
        *("block-size", "model", "host", "port", "scheduler-cls", "distributed-executor-backend", "api-key")
    ]


def test_a_no_break_space_inside_a_value_is_kept():
    value = '{"style": "use\u00a0--brief mode"}'
    flags = parse_flags(["--default-chat-template-kwargs", value, "--served-model-name=a\u00a0b"], None)
    assert [flag.values for flag in flags] == [(value,), ("a\u00a0b",)]


def test_vllm_arg_wins_over_a_case_and_its_config_file_loses(served):
    extra = ["--config", "prod.yaml", "--seed=2", "--scheduler-cls=a.B"]
    words, _ = served({"args": "--seed 1", "block_size": 32}, "{block-size: 8, dtype: half}", extra)
    assert words == ["--block-size=32", "--dtype=half", "--scheduler-cls=a.B", "--seed=2"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("-dp 200", "a case has 1 to 16 ranks"),
        ("--ec-transfer-c={}", "cannot honour --ec-transfer-config"),
        ("--ec-transfer-config.ec_role ec_both", "cannot honour --ec-transfer-config"),
        ("--enable-prefix-caching true", "an unexpected word after --enable-prefix-caching"),
        ("org/one --seed 1 org/two", "an unexpected word after --seed"),
        ("--max-num-seqs\u00a0512", "unusual space after --max-num-seqs"),
        (["--max-num-seqs\u202f512"], "unusual space after --max-num-seqs"),
        ("--port 80\u00a0--no-enable-prefix-caching", "unusual space after --port"),
        ("--hf-overrides={}\u3000-tp=2", "unusual space after --hf-overrides"),
        ("--kv-cache-dtype fp8\u00a0", "unusual space after --kv-cache-dtype"),
        ("org/one\u00a0--seed 1", "unusual space before the first flag"),
        ("--kv-offloading-size lots", "takes a number of GiB above 0"),
        ("--block-size many", "--block-size takes a whole number"),
        ("--seed '1", "cannot be read as a command line"),
        ("--config absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(served, args, cause):
    with pytest.raises(InputError, match=cause):
        served({"args": args})


def loaded(folder, args="", **keys):
    return load_cases([write_case(folder, "c", CHAT, engine={"args": args}, **keys)])[0]


@pytest.mark.parametrize(
    ("args", "keys"),
    [
        ("-dp 2", {"dp": 2}),
        ("--kv_offloading_size=8.5 --kv-offloading-backend native", {"offload": {"gib": 8.5}}),
        ("--kv-offloading-size 8 --kv-offloading-backend lmcache", {"lmcache": {}}),
        (
            """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:1"}'""",
            {"kv_events": True},
        ),
        ("--kv-events-config.enable_kv_cache_events true", {"kv_events": True}),
        ("--enable-lora", {"never_shared": ["adapters"]}),
    ],
)
def test_a_serve_flag_means_the_same_as_the_cases_key(tmp_path, args, keys):
    assert (
        loaded(tmp_path, args).deployment
        == loaded(tmp_path, **keys).deployment
        != loaded(tmp_path).deployment
    )


@pytest.mark.parametrize(
    ("keys", "is_offered"),
    [
        ({}, True),
        ({"lmcache": {}}, True),
        ({"lmcache": {"gib": 1}}, False),
        ({"offload": {"gib": 1}}, False),
    ],
)
def test_a_refusal_offers_a_running_server_only_where_the_case_can_run_on_one(tmp_path, keys, is_offered):
    deployment = loaded(tmp_path, "--ec-transfer-config {}", **keys).deployment
    with pytest.raises(InputError, match="Leave the flag out") as refusal:
        resolve_deployment(deployment, ExtraFlags())
    assert ("--vllm-url" in str(refusal.value)) == is_offered


def test_a_cases_keys_win_over_its_flags(tmp_path):
    keys = {"dp": 1, "offload": {"num_tokens": 64}}
    assert (
        loaded(tmp_path, "-dp 200 --kv-offloading-size 8", **keys).deployment
        == loaded(tmp_path, **keys).deployment
    )


def test_ranks_are_left_to_the_balancer_unless_pinned(tmp_path):
    cases = loaded(tmp_path), loaded(tmp_path, "-dp 2"), loaded(tmp_path, "-dp 2", routing="pinned")
    assert [case.uses_dp_balancer for case in cases] == [False, True, False]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"routing": "pinned"}, "routing: applies to several data-parallel ranks"),
        ({"lmcache": {}, "offload": {"gib": 1}}, "keep one of the two"),
        ({"lmcache": {"gib": 1, "num_chunks": 2}}, "num_chunks or gib, and not both"),
        ({"offload": {}}, "offload"),
        ({"never_shared": ["images"]}, "qwen30 has no image_processor"),
        ({"never_shared": ["adaptors"]}, "adapters"),
        ({"aborts": ["running"], "lmcache": {}}, "concurrency"),
    ],
)
def test_keys_that_do_not_fit_are_refused(tmp_path, keys, cause):
    with pytest.raises(InputError, match=f"c.yaml: .*{cause}"):
        loaded(tmp_path, **keys)


def test_a_refusal_comes_before_any_install_and_only_for_a_server_that_kvconform_starts(
    run_suite, gate, tmp_path
):
    write_case(tmp_path, "c", CHAT, engine={"args": "--ec-transfer-config {}"}, snapshot=False)
    refused = run_suite("--vllm", "0.0.1")
    assert (
        refused.status,
        "c.yaml: a weightless server cannot honour --ec-transfer-config" in refused.output,
    ) == (
        2,
        True,
    )
    assert ("installing" in refused.output, run_suite().status) == (False, 0)
    assert "The case's serve flags were not applied" in gate().output


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("--kv-cache-dtype", "fp8", "fp8"),
        ("--hf-token", "hf_abc", "[masked]"),
        ("--generation-config", str(Path.home() / "config"), "[masked]"),
        (
            "--x",
            '{"n": 2, "a": {"api_key": "k", "dir": "./b"}}',
            '{"n":2,"a":{"api_key":"[masked]","dir":"[masked]"}}',
        ),
    ],
    ids=["plain", "secret", "path", "json"],
)
def test_a_stored_flag_holds_no_secret_or_path(name, value, stored):
    assert mask_flag(Flag(name, (value,))).values == (stored,)


def test_a_length_for_all_servers_does_not_apply_to_the_probes(tmp_path):
    extra = ExtraFlags.parse(["--max-model-len=32768", "--seed=1"], tmp_path)
    stated = resolve_deployment(probe_deployment(load_profile("qwen30")), extra)
    assert (stated.max_model_len, stated.flags[-1].name) == (1024, "--seed")
