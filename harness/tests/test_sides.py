"""The ways to name a side of a gate. tests/real gates a real source checkout."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from kvconform import InputError
from kvconform.gating.runs import SideRunner
from kvconform.gating.sides import EngineSide, parse_side
from kvconform.installation.environments import environment_name
from kvconform.releases import is_newer_than_known_rules
from records import run_record, typed
from samples import CHAT, TRICKY, write_case

FILES = {
    "vllm/__init__.py": "",
    "vllm/_C.abi3.so": "a kernel",
    "requirements/cuda.txt": "-r common.txt\n--extra-index-url x\ntorch==2.0  # pinned\n",
    "requirements/common.txt": "# all\nnumpy; python_version > '3'\n",
    "setup.py": "raise SystemExit('never run')",
}


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path / "cache"))
    for name, text in FILES.items():
        (path := tmp_path / "fork" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "fork"


def git(*words):
    subprocess.run(
        ["git", "-C", "fork", "-c", "user.name=kvconform", "-c", "user.email=kvconform@localhost", *words],
        check=True,
    )


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("vllm/vllm-openai:v0.36.0", EngineSide("0.36.0")),
        ("hub.example:5000/mirror/vllm-openai:v0.35.0-cu129@sha256:ab12", EngineSide("0.35.0")),
        ("vllm/vllm-openai-rocm:v0.32.0,0.5.5", EngineSide("0.32.0", lmcache="0.5.5")),
        ("rocm/vllm:rocm7.0.0_vllm_0.11.2_20251210", EngineSide("0.11.2")),
    ],
)
def test_an_image_stands_for_its_release(text, engine):
    assert parse_side(text, None) == engine


@pytest.mark.parametrize(
    ("image", "advice"),
    [
        ("vllm/vllm-openai:latest", "Give the release that it holds"),
        ("vllm/vllm-openai", "Give the release that it holds"),
        ("vllm/vllm-openai:v0.36.0-patched", "a wheel|its wheel"),
        ("vllm/vllm-openai:nightly-770a0d5ea", "vllm@770a0d5ea"),
        ("lmcache/vllm-openai:v0.5.5", "names no vLLM release"),
        ("nvcr.io/nvidia/vllm:25.09-py3", "names no vLLM release"),
    ],
)
def test_a_tag_that_names_no_release_gets_what_to_give(image, advice):
    with pytest.raises(InputError, match=advice):
        parse_side(image, None)


def test_a_checkout_becomes_a_wheel_without_kernels_that_follows_each_edit(checkout):
    (checkout / "PKG-INFO").write_text("Name: vllm\nVersion: 0.35.0\n")
    side = parse_side("fork", None)
    with zipfile.ZipFile(side.wheel) as wheel:
        names, about = wheel.namelist(), wheel.read(f"vllm-{side.vllm}.dist-info/METADATA").decode()
    assert (side.vllm.partition("+")[0], "vllm/_C.abi3.so" in names) == ("0.35.0", False)
    assert about.endswith("Requires-Dist: numpy; python_version > '3'\nRequires-Dist: torch==2.0\n")
    assert parse_side(shutil.make_archive("vllm-0.35.0", "gztar", base_dir="fork"), None) == side
    assert parse_side(side.wheel, None) == side
    (checkout / "vllm/__init__.py").write_text("# edited")
    assert parse_side("fork", None).vllm != side.vllm


def test_a_git_ref_is_numbered_by_its_tag_and_its_rules_are_only_assumed(checkout):
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "One"], ["tag", "v0.35.0"]):
        git(*words)
    (checkout / "vllm/__init__.py").write_text("# a pull request")
    for words in (
        ["commit", "-qam", "Two"],
        ["update-ref", "refs/pull/7/head", "HEAD"],
        ["reset", "-q", "--hard", "v0.35.0"],
    ):
        git(*words)
    url = f"git+{checkout.as_uri()}"
    released, proposed = parse_side(f"{url}@v0.35.0", None), parse_side(f"{url}@refs/pull/7/head", None)
    assert [side.vllm.partition("+")[0] for side in (released, proposed)] == ["0.35.0", "0.35.1.dev1"]
    assert [is_newer_than_known_rules(side.vllm) for side in (released, proposed)] == [False, True]
    assert [parse_side(text, None) for text in (url, "fork", "fork@refs/pull/7/head")] == [
        released,
        released,
        proposed,
    ]
    with pytest.raises(InputError, match="git failed"):
        parse_side(f"{url}@absent", None)


def test_two_wheels_of_one_version_get_two_environments():
    names = set()
    for content in ("one", "two"):
        (wheel := Path("vllm-0.36.0-py3-none-any.whl")).write_text(content)
        names.add(environment_name("0.36.0", None, parse_side(wheel.name, None).wheel))
    assert len(names - {environment_name("0.36.0")}) == 2


@pytest.fixture
def gate_files(cli, tmp_path, monkeypatch):
    """Gate compose.yaml against an edited copy, and return each side's release and max_model_len."""
    text = (TRICKY / "deployments/compose.yaml").read_text()
    Path("old.yaml").write_text(text)
    write_case(tmp_path, "c", CHAT, engine={"config": "../old.yaml"})
    seen = []

    def records(runner, *sides, on_first=None):
        seen.extend((side.vllm, runner.suite(side).cases[0].deployment.max_model_len) for side in sides)
        return [typed(run_record())] * 2

    def run(old, new, *arguments):
        Path("new.yaml").write_text(text.replace(old, new))
        result = cli("gate", *(arguments or ("old.yaml", "new.yaml")))
        return seen or result.err

    monkeypatch.setattr(SideRunner, "records", records)
    return run


@pytest.mark.parametrize(
    ("old", "new", "arguments", "sides"),
    [
        ("v0.35.0", "v0.36.0", [], [("0.35.0", 32_000), ("0.36.0", 32_000)]),
        ("32k", "8k", [], [("0.35.0", 32_000), ("0.35.0", 8000)]),
        ("32k", "8k", ["1", "2", "--old-deployment=new.yaml"], [("1", 8000), ("2", 32_000)]),
    ],
)
def test_a_deployment_file_is_a_side_with_its_image_and_its_flags(gate_files, old, new, arguments, sides):
    assert gate_files(old, new, *arguments) == sides


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("v0.35.0", "nightly", "pass the file to --old-deployment or --new-deployment"),
        ("Qwen3-30B", "Qwen3-8B", "serves another model"),
    ],
)
def test_a_file_that_cannot_be_a_side_is_refused(gate_files, old, new, cause):
    assert cause in gate_files(old, new)
