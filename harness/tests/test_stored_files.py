"""Files from earlier releases open with nothing lost. Each folder of data/released names its commit."""

import json
import shutil

import msgspec
import pytest

from kvconform.records.layout_file import read_layout
from kvconform.records.policy import Policy, load_policy
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record, record_in
from kvconform.support.documents import read_json, schema
from records import run_record
from samples import CHURN, RECORDED

RELEASED = RECORDED.with_name("released") / "b5e289f"
VERSION_2, VERSION_3 = RELEASED.with_name("7c39c29"), RELEASED.with_name("55aeef3")


def test_cases_profile_snapshots_and_deviations_give_the_same_checks_and_datasets(cli, run_suite, tmp_path):
    shutil.copytree(RELEASED / "cases", tmp_path / "cases")
    result = run_suite("--no-skips", "--known-deviations", "cases/known-deviations.yaml")
    assert (result.status, "test_snapshot" in result.checks("passed")) == (0, True), result.output
    compared = cli("compare", RELEASED / "offline-run.json", tmp_path / "record.json")
    assert compared.out.startswith("OK: the datasets and the checks are as before. No engine ran")


def test_a_case_folder_verifies_and_comes_out_the_same_again(cli, tmp_path):
    assert cli("verify", RELEASED / "folder").status == 0
    assert cli("materialize", "case", RELEASED / "cases/chat.yaml", "--output-root", tmp_path).status == 0
    names = [path.relative_to(tmp_path) for path in tmp_path.glob("*/*") if path.name != "manifest.json"]
    assert len(names) == 4
    assert all((tmp_path / name).read_bytes() == (RELEASED / "folder" / name).read_bytes() for name in names)


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize(
    "path", [RELEASED / "offline-run.json", *sorted(RECORDED.glob("runs/*.json"))], ids=lambda path: path.stem
)
def test_a_run_record_loses_nothing(path):
    stored = read_json(path)
    assert stored.pop("schema") == "kvconform-run-v1"
    assert holds(json.loads(msgspec.json.encode(load_record(path))), stored)


def test_a_record_of_version_2_opens_whole(tmp_path):
    (path := tmp_path / "record.json").write_text(json.dumps(run_record()))
    stored = read_json(path)
    assert stored["schema"] == "kvconform-run-v2"
    assert holds(json.loads(msgspec.json.encode(load_record(path))), stored)


def test_version_2s_cases_snapshots_and_policy_pass_as_they_are(cli, run_suite, tmp_path):
    shutil.copytree(VERSION_2 / "cases", tmp_path / "cases")
    result = run_suite("--no-skips", "--known-deviations", "cases/known-deviations.yaml")
    assert (result.status, load_policy(VERSION_2 / "cases/policy.yaml")) == (0, Policy()), result.output
    for name in ("run.json", "lmcache-run.json"):
        for case, stored in load_record(VERSION_2 / name).cases.items():
            assert result.record["cases"][case]["dataset"] == msgspec.to_builtins(stored.dataset)


@pytest.mark.parametrize(
    ("name", "tier", "told"),
    [("run.json", "the CPU tier", "2 cases"), ("lmcache-run.json", "LMCache", "qwen30-trace-lmcache")],
)
def test_version_2s_records_open_whole_with_their_tiers(cli, name, tier, told):
    record, compared = load_record(VERSION_2 / name), cli("compare", VERSION_2 / name, VERSION_2 / name)
    assert holds(json.loads(msgspec.json.encode(record)), read_json(VERSION_2 / name))
    assert any(tier in case.hits_by_tier for case in record.cases.values())
    assert (compared.status, f"exactly as many tokens as the old one on {told}" in compared.out) == (
        0,
        True,
    ), compared.out


def test_version_2s_layout_opens_whole_and_gives_an_estimate(cli):
    assert json.loads(msgspec.json.encode(read_layout(VERSION_2 / "layout.json"))) == read_json(
        VERSION_2 / "layout.json"
    )
    result = cli("estimate", "-i", CHURN, "--trace-block-size=16", "--layout", VERSION_2 / "layout.json")
    assert (result.status, "blocks of 576" in result.out) == (0, True), result.err


def test_records_of_version_3_open_whole_and_are_compared_by_their_prefill(cli):
    """The new record is of the same deployment with prefix caching off, which that kvconform let pass."""
    old, new = (VERSION_3 / f"{side}.json.gz" for side in ("old", "new"))
    assert read_json(old)["schema"] == "kvconform-run-v3"
    assert holds(json.loads(msgspec.json.encode(load_record(old))), read_json(old))
    result = cli("compare", old, new)
    assert (result.status, "prefills 64% more tokens" in result.out.splitlines()[0]) == (1, True), result.out
    assert cli("compare", old, old).status == 0


def test_a_record_of_version_3_gets_the_reason_of_each_case_without_hits():
    record = load_record(path := VERSION_3 / "unmeasured.json.gz")
    stored, opened = read_json(path), json.loads(msgspec.json.encode(record))
    assert (stored["schema"], holds(opened, stored)) == ("kvconform-run-v3", True)
    causes = {name: case.unmeasured and case.unmeasured.cause for name, case in record.cases.items()}
    assert causes == {
        "smollm2-trace-measured": None,
        "smollm2-trace-absent": "unsupported",
        "smollm2-trace-lmcache": "left_out",
        "smollm2-trace-refused": "release",
    }


def test_a_record_of_version_3_gets_the_current_name_of_an_uncovered_part():
    stored = read_json(path := VERSION_3 / "old.json.gz")
    name, case = next(iter(stored["cases"].items()))
    case["deployment"]["uncovered"] = ["LMCache's split of prefill and decode", "OddConnector"]
    uncovered = record_in(stored, path).cases[name].deployment.uncovered
    assert (stored["schema"], uncovered) == (
        "kvconform-run-v3",
        ["LMCache's P/D disaggregation", "OddConnector"],
    )


def test_the_cases_and_the_policy_that_init_wrote_with_version_3_pass_as_they_are(run_suite, tmp_path):
    shutil.copytree(VERSION_3, tmp_path, dirs_exist_ok=True)
    result = run_suite("--no-skips")
    assert (result.status, load_policy(VERSION_3 / "cases/policy.yaml")) == (0, Policy()), result.output
    assert "test_snapshot" in result.checks("passed")


def test_the_records_schema_is_made_from_its_type():
    stated = {key: value for key, value in schema("run-record").items() if key != "$schema"}
    assert stated == json.loads(json.dumps(msgspec.json.schema(RunRecord)))
