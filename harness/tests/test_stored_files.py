"""What an earlier release stored opens whole. Everything in data/released was written by b5e289f."""

import json
import shutil

import msgspec
import pytest

from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record
from kvconform.support.documents import read_json, schema
from records import run_record
from samples import RECORDED

RELEASED = RECORDED.with_name("released")


def test_cases_profile_snapshots_and_deviations_give_the_same_checks_and_datasets(cli, run_suite, tmp_path):
    shutil.copytree(RELEASED / "cases", tmp_path / "cases")
    result = run_suite("--no-skips", "--known-deviations", "cases/known-deviations.yaml")
    assert (result.status, "test_snapshot" in result.checks("passed")) == (0, True), result.output
    compared = cli("compare", RELEASED / "offline-run.json", tmp_path / "record.json")
    assert compared.out.startswith("OK: no engine -> no engine: no hits were compared, as no engine ran\n")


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


def test_the_records_schema_is_made_from_its_type():
    stated = {key: value for key, value in schema("run-record").items() if key != "$schema"}
    assert stated == json.loads(json.dumps(msgspec.json.schema(RunRecord)))
