"""Each offline check passes on a sound artifact, and fails on one that is damaged in the way it looks for."""

import importlib
import inspect
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.folder import DATASET, MANIFEST, PRIVATE_JSONL, PUBLIC_CSV, CaseFolder
from kvconform.cases.loading import load_cases
from kvconform.cases.materialize import materialize_case
from kvconform.cases.prepared import encode_folder
from kvconform.cases.workload import load_workload
from kvconform.errors import SetupFailure
from kvconform.options import Options
from samples import CHAT, CHURN, FIXED, check_names, write_case, write_rows
from test_boundary_sweep import CAUGHT_AT_BOUNDARIES
from test_wrong_deployments import CAUGHT as CAUGHT_ON_A_TOY
from test_wrong_engines import CAUGHT
from test_wrong_loads import CAUGHT_UNDER_LOAD

TRACE = CHAT | {"dataset": "dynamo", "expect": {"dropped": 0}}
LOGGED = {
    "kind": "trace",
    "source": {"file": str(CHURN), "block_size": 16},
    "engine": {"block_size": 16, "num_blocks": 200},
}
LOG = "scheduler.log"


def text(name, old, new):
    def damage(root):
        before = (root / name).read_text()
        assert old in before
        (root / name).write_text(before.replace(old, new, 1))

    return damage


def manifest(**changes):
    return lambda root: (root / MANIFEST).write_text(
        json.dumps(json.loads((root / MANIFEST).read_text()) | changes)
    )


def second_row(change):
    def damage(root):
        rows = CaseFolder(root).json_lines(PRIVATE_JSONL)
        write_rows(root / PRIVATE_JSONL, [rows[0], rows[1] | change(rows[1]), *rows[2:]])

    return damage


def second_prompt(change):
    return second_row(lambda row: {"body": row["body"] | {"prompt": change(row["body"]["prompt"])}})


def word(position, new):
    return second_prompt(
        lambda prompt: " ".join(
            new if at == position + 1 else old for at, old in enumerate(prompt.split(" "))
        )
    )


def prompt_in_manifest(root):
    manifest(public_csv=CaseFolder(root).rows[0].body["prompt"])(root)


DAMAGE = [
    (
        "test_files_match_their_schemas",
        TRACE,
        manifest(requests="many"),
        "requests: it is text, but must be a whole number",
    ),
    ("test_files_match_their_schemas", TRACE, text(PUBLIC_CSV, "\n0.000000000000", "\n0.0"), "line 2"),
    (
        "test_files_match_their_schemas",
        FIXED,
        second_row(lambda _: {"extra": 1}),
        "line 2: expected the v1 fields",
    ),
    (
        "test_only_complete_blocks_have_ids",
        TRACE,
        text(PUBLIC_CSV, ",0|1|", ",999|0|1|"),
        "request 0 .* block ids",
    ),
    (
        "test_public_and_private_rows_agree",
        TRACE,
        second_row(lambda _: {"session_id": 77}),
        "request 1: .* on session",
    ),
    (
        "test_public_and_private_rows_agree",
        FIXED,
        text(PRIVATE_JSONL, '"min_tokens":4', '"min_tokens":0'),
        "on min_tokens",
    ),
    (
        "test_public_and_private_rows_agree",
        FIXED,
        text(PUBLIC_CSV, "0.040000000000,40,4,4,\n", ""),
        "has 4 rows",
    ),
    (
        "test_nothing_private_is_public",
        TRACE,
        lambda root: (root / DATASET).rename(root / "public/d.jsonl"),
        "d.jsonl",
    ),
    ("test_nothing_private_is_public", TRACE, prompt_in_manifest, "prompt is in the public folder"),
    (
        "test_nothing_private_is_public",
        TRACE,
        text(PUBLIC_CSV, "block_hash_ids", "block_hash_ids,prompt"),
        "header",
    ),
    ("test_nothing_private_is_public", FIXED, text(PUBLIC_CSV, ",0,\n", ",0,1|0|0\n"), "token ids"),
    ("test_arrivals_and_rates", TRACE, second_row(lambda _: {"arrived_at": 99.0}), "request 2 arrives"),
    ("test_arrivals_and_rates", TRACE, manifest(tensor_parallel_size=2), "global_offered_request_rate"),
    (
        "test_arrivals_and_rates",
        FIXED,
        second_row(lambda _: {"arrived_at": 0.011}),
        "the request rate puts it at 0.01",
    ),
    ("test_manifest_hashes", TRACE, word(3, "other"), "real_requests.jsonl hashes to"),
    ("test_manifest_hashes", FIXED, text(PUBLIC_CSV, ",40,", ",41,"), "frontier.csv hashes to"),
    ("test_manifest_hashes", FIXED, manifest(row_vector_sha256="0" * 64), "the row vector hashes to"),
    (
        "test_fixed_requests_share_nothing",
        FIXED,
        text(PRIVATE_JSONL, "[2,", "[1,"),
        "request 1 starts with the same token",
    ),
    (
        "test_rows_are_the_cases_requests",
        TRACE,
        second_row(lambda _: {"output_length": 999}),
        "request 1 has 266 input and 999 output tokens in the case folder, but 266 and 7 in the case",
    ),
    ("test_expected_figures", TRACE, None, "dropped is 1, but expect.dropped is 0"),
    (
        "test_dataset_has_the_same_requests",
        TRACE,
        text(DATASET, '"input_text":"', '"input_text":" a'),
        "row 0",
    ),
    (
        "test_second_materialization_is_identical",
        TRACE,
        word(3, "other"),
        "real_requests.jsonl came out differently",
    ),
    ("test_prompts_encode_to_their_length", TRACE, word(3, "two words"), "request 1 re-encodes to"),
    (
        "test_round_trip_is_stable",
        TRACE,
        word(3, "cafe\u0301"),
        "request 1 does not decode to its original text",
    ),
    ("test_prompts_hold_no_special_tokens", TRACE, word(3, "<|im_end|>"), "request 1 holds 1 special"),
    (
        "test_sharing_equals_the_trace",
        TRACE,
        word(95, "other"),
        "request 1 shares 95 tokens with request 0, but the trace says 96",
    ),
    (
        "test_block_ids_match_the_text",
        TRACE,
        word(20, "other"),
        "request 1, block 1: id 1 was used earlier for another prefix",
    ),
    (
        "test_block_ids_match_the_text",
        TRACE,
        text(PUBLIC_CSV, ",0|1|", ",999|1|"),
        "id 0 has the same prefix as id 999",
    ),
    (
        "test_logged_first_starts_equal_the_estimate",
        LOGGED,
        text(LOG, "320, computed: 304", "320, computed: 288"),
        "request 4 .* reused 288 tokens, but the estimate is 304",
    ),
    (
        "test_logged_first_starts_equal_the_estimate",
        LOGGED,
        text(LOG, "Request 599 started", ""),
        "its 599 requests",
    ),
]


@pytest.mark.parametrize(("name", "spec", "damage", "cause"), DAMAGE, ids=[f"{row[0][5:]}" for row in DAMAGE])
def test_a_check_sees_its_damage(qwen, tmp_path, name, spec, damage, cause):
    modules = [
        importlib.import_module(f"kvconform.checks.test_{part}")
        for part in ("folder", "prompts", "scheduler_log")
    ]
    check = next(getattr(module, name) for module in modules if hasattr(module, name))
    (loaded,), root = load_cases([write_case(tmp_path, "c", spec)]), tmp_path / "folder"
    sound = load_workload(loaded, TraceAccess())
    materialize_case(loaded, sound, qwen, root)
    (root / LOG).write_bytes(CHURN.with_name("churn.0.35.0.log").read_bytes())

    def run_check(workload):
        given = {
            "kv_case": loaded,
            "kv_folder": CaseFolder(root),
            "kv_suite": SimpleNamespace(workload=lambda _: workload, access=TraceAccess(), options=Options()),
            "kv_trace": workload.trace,
            "kv_tokenizer": qwen,
            "tmp_path": tmp_path / "again",
            "kv_scheduler_log": (root / LOG, "0.35.0"),
        }
        check(
            *(
                given[key] if key in given else encode_folder(given["kv_folder"], qwen)
                for key in inspect.signature(check).parameters
            )
        )

    run_check(sound)
    if damage:
        damage(root)
    with pytest.raises((AssertionError, SetupFailure), match=cause):
        run_check(sound if damage else replace(sound, dropped=1))


def test_every_check_has_been_seen_to_fail():
    in_test_plugin = {"test_snapshot"}
    assert {
        row[0] for row in DAMAGE
    } | CAUGHT | CAUGHT_ON_A_TOY | CAUGHT_UNDER_LOAD | CAUGHT_AT_BOUNDARIES | in_test_plugin == set(
        check_names()
    )
