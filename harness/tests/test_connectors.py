"""A user's KV connectors, their sizes, and what `simulate` reports about a cache tier."""

import json

import pytest
from msgspec.structs import replace

from kvconform.cases.fault_injection import fault_injection_cases
from kvconform.cases.loading import load_cases
from kvconform.deployments.files.reading import DeploymentFile, read_deployment
from kvconform.deployments.overrides import hash_settings
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.errors import InputError
from kvconform.layout import TierLayout
from kvconform.measuring.recording import case_record
from kvconform.reports.load import load_notes, tier_table
from kvconform.reports.sweep import SweepPoint
from loads import write_load
from toy_core import toy_load

OFFLOAD = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 2**31}}
LMCACHE = 'vllm serve qwen30 --kv-transfer-config \'{"kv_connector": "LMCacheConnectorV1"}\''


def several(*parts):
    return {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": list(parts)}}


def deployment_with(folder, config, **load):
    (case,) = load_cases([write_load(folder, load, engine={"args": ["--kv-transfer-config", config]})])
    return case.deployment


@pytest.mark.parametrize("config", [OFFLOAD | {"kv_load_failure_policy": "fail"}, several(OFFLOAD)])
def test_a_config_is_kept_as_written(tmp_path, config):
    found = deployment_with(tmp_path, config)
    assert (json.loads(found.connector.transfer_config), found.connector.gib, found.uncovered) == (
        config,
        2,
        (),
    )


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"kv_connector": "MooncakeConnector"}, "MooncakeConnector"),
        (
            OFFLOAD | {"kv_connector_module_path": "custom.code"},
            "OffloadingConnector with a module of your own",
        ),
        (
            {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"transfer_mode": "push"}},
            "NixlConnector that pushes",
        ),
    ],
)
def test_what_cannot_run_is_named_and_the_rest_still_runs(tmp_path, other, named):
    found = deployment_with(tmp_path, several(other, OFFLOAD))
    assert (json.loads(found.connector.transfer_config), found.uncovered) == (several(OFFLOAD), (named,))


def test_nixl_runs_only_with_prefill_decode_disaggregation(tmp_path):
    alone, disaggregated = (
        deployment_with(tmp_path, {"kv_connector": "NixlConnector"}, **load)
        for load in ({}, {"prefill_replicas": 1})
    )
    assert (alone.connector, "prefill_replicas" in alone.uncovered[0], disaggregated.connector.kind.key) == (
        None,
        True,
        "nixl",
    )


@pytest.mark.parametrize(("variable", "gib"), [("", 12), ("LMCACHE_MAX_LOCAL_CPU_SIZE=7", 7)])
def test_lmcaches_file_is_read_and_its_variables_win(tmp_path, variable, gib):
    case = write_load(tmp_path, {}, engine={"config": "../start.sh"})
    (tmp_path / "start.sh").write_text(f"LMCACHE_CONFIG_FILE=/etc/lm.yaml {variable} {LMCACHE}")
    with pytest.raises(InputError, match=r"lm\.yaml is not there"):
        load_cases([case])
    (tmp_path / "lm.yaml").write_text(
        "chunk_size: 512\nmax_local_cpu_size: 12\nremote_url: redis://u:s3cret@h"
    )
    found = load_cases([case])[0].deployment
    assert (found.connector.gib, dict(found.env)["LMCACHE_CHUNK_SIZE"]) == (gib, "512")
    assert (found.uncovered, "s3cret" in repr(found)) == (("LMCache's remote tier",), False)


@pytest.mark.parametrize("wrapped", [dict, several])
@pytest.mark.parametrize("setting", ["remote_url", "external_lookup_client", "extra_config", "gds_path"])
def test_no_address_in_the_flag_reaches_lmcache(tmp_path, wrapped, setting):
    extra = {f"lmcache.{setting}": "redis://u:s3cret@h", "lmcache.max_local_cpu_size": 9}
    config = wrapped({"kv_connector": "LMCacheConnectorV1", "kv_connector_extra_config": extra})
    found = deployment_with(tmp_path, config)
    assert (found.connector.gib, "s3cret" in repr(found)) == (9, False)
    assert resolve_deployment(found, ExtraFlags()).env == (("LMCACHE_MAX_LOCAL_CPU_SIZE", "9"),)


def started_beside(folder, server_flags):
    """Write start.sh, which starts an LMCache server and vLLM, and return the deployment read from it."""
    case = write_load(folder, {}, engine={"config": "../start.sh"})
    (folder / "start.sh").write_text(
        f"lmcache server --l1-size-gb 20 {server_flags} &\n{LMCACHE.replace('ConnectorV1', 'MPConnector')}"
    )
    return load_cases([case])[0].deployment


@pytest.mark.parametrize(
    ("flags", "args", "uncovered"),
    [
        ("--eviction-policy LRU --eviction-ratio 0.2 --port 5555", (), ()),
        ("--chunk_size=512 --separate-object-groups", ("--chunk-size=512", "--separate-object-groups"), ()),
        ("--eviction-trigger-watermark 0.95", ("--eviction-trigger-watermark=0.95",), ()),
        ("""--l2-adapter '{"type": "resp", "password": "s3cret"}'""", (), ("LMCache's second level",)),
    ],
)
def test_only_the_lmcache_server_flags_that_affect_hits_are_kept(tmp_path, flags, args, uncovered):
    found = started_beside(tmp_path, flags)
    assert (found.connector.gib, found.connector.args, found.uncovered) == (20, args, uncovered)
    assert "s3cret" not in repr(found)


@pytest.mark.parametrize(
    ("flags", "stored_hash"),
    [
        ("", "3542"),
        ("--chunk-size 512 --separate-object-groups", "f5d7"),
        ("--l2-adapter '{}'", "dd0b"),
    ],
    ids=["size", "options", "not covered"],
)
def test_the_hash_of_an_lmcache_servers_settings_equals_that_in_earlier_records(tmp_path, flags, stored_hash):
    """With any other hash, a gate against an earlier record would report a change that nobody made."""
    started_beside(tmp_path, flags)
    described = read_deployment(DeploymentFile(tmp_path / "start.sh"))
    assert hash_settings(described)["LMCache's server"] == stored_hash


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"args": ["--host", "0.0.0.0"]}, "lmcache.args takes"),
        ({"args": ["--chunk-size", 512, "--l2-adapter={}"]}, "lmcache.args takes"),
        ({"args": ["--chunk-size=512 stray"]}, "lmcache.args takes"),
        (
            {"args": ["--eviction-ratio=20"]},
            "--eviction-ratio has an invalid value. It takes a fraction up to 1",
        ),
        ({"num_tokens": 8192, "gib": 1}, "not both"),
    ],
)
def test_a_case_cannot_give_lmcaches_server_any_other_flag(tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        load_cases([write_load(tmp_path, {}, lmcache=keys)])


def test_no_address_or_command_reaches_the_servers_connector(tmp_path):
    private = {"host": "tcp://s3cret", "server_urls": "s3cret:1", "autostart": True, "api_key": "s3cret"}
    extra = {f"lmcache.mp.{key}": value for key, value in (private | {"lazy_offload": True}).items()}
    found = deployment_with(
        tmp_path, {"kv_connector": "LMCacheMPConnector", "kv_connector_extra_config": extra}
    )
    assert json.loads(found.connector.transfer_config)["kv_connector_extra_config"] == {
        "lmcache.mp.lazy_offload": True
    }


@pytest.mark.parametrize("model", ["gptoss", "qwen3next", "deepseek3"])
def test_lmcaches_server_goes_with_any_model_and_ranks(tmp_path, model):
    args = ["-dp", 2, "--speculative-config", {"method": "ngram", "num_speculative_tokens": 2}]
    (case,) = load_cases([write_load(tmp_path, {}, model=model, tp=4, lmcache={}, engine={"args": args})])
    served = resolve_deployment(case.deployment, ExtraFlags())
    assert (served.connector.kind.key, served.uncovered) == ("lmcache", ())


def test_cases_that_differ_only_in_size_share_one_fault_injection_case(tmp_path):
    connectors = {
        "a": {"offload": {"gib": 1}},
        "b": {"offload": {"gib": 2}},
        "c": {"simple_offload": {"gib": 1}},
        "d": {},
    }
    cases = load_cases([write_load(tmp_path, {}, name, **keys) for name, keys in connectors.items()])
    assert [case.id for case in fault_injection_cases(cases)] == [
        "qwen30-trace-a-hostile",
        "qwen30-trace-c-hostile",
    ]


@pytest.mark.parametrize(
    ("blocks", "chunks", "tier_hits", "expected"),
    [
        (70, 70, 0, "too small"),
        (70, 700, 0, "hardly helps"),
        (10_000, 70, 0, "not needed"),
        (70, 70, 999, ""),
    ],
)
def test_a_note_explains_why_a_cache_tier_has_no_hits(tmp_path, blocks, chunks, tier_hits, expected):
    record = case_record(
        toy_load(write_load(tmp_path, {"users": 8 if blocks < 100 else 1}, engine={"num_blocks": blocks}))
    )
    layout = replace(
        record.layout, capacity_tokens=16 * blocks, tiers=(TierLayout("offload", "0.36.0", 16, chunks),)
    )
    load = replace(record.load, runs=[replace(record.load.runs[0], tier_hit_tokens=tier_hits)])
    points = [SweepPoint("c", {}, replace(record, layout=layout, load=load))]
    notes = list(load_notes(points))
    assert ([expected in note for note in notes], tier_table(points).rows[0][2]) == (
        [True] * bool(expected),
        f"{16 * chunks:,}",
    )
