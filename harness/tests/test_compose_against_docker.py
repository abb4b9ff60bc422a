"""The compose reader against `docker compose config`, which resolves a project without a daemon."""

import json
import os
import random
import shutil
import subprocess

import pytest

from kvconform import InputError
from kvconform.deployments.files.reading import DeploymentFile, read_deployment

PROJECTS, PARTS = 300, 3
COMPOSE = shutil.which("docker-compose")
IMAGE = "vllm/vllm-openai:v0.36.0"
NUMBERS = """
2 ${A} $A ${U:-3} ${E:-4} ${E-5}6 ${A:+7} ${U:+7}8 ${U:-${A}} ${U:-${E:-9}} ${A:?why} 1$A ${B} ${Q} ${A+1}1
"""
VALUES = [
    "1",
    "'2'",
    '"3"',
    "$A",
    "'$A'",
    '"${A}4"',
    "${U:-5}",
    "6 # six",
    "",
    "a b",
    "$$A",
    "\\$A",
    "${VLLM_A:-0}",
]


def service_of(chance, is_whole):
    def number():
        return chance.choice(NUMBERS.split())

    def variable():
        return chance.choice(["VLLM_A", "VLLM_B", "VLLM_C"])

    flags = f"org/m -tp {number()} --seed {number()}"
    parts = {
        "command": chance.choice(
            [
                flags,
                flags.split(),
                f"{flags}\n--block-size '{number()}'\n",
                f'{flags} --hf-overrides "{{\\"a\\": {number()}}}"',
                f"{flags} && echo done",
                f"{flags} 2>&1",
            ]
        ),
        "environment": chance.choice(
            [
                {variable(): number(), variable(): 7},
                [f"{variable()}={number()}", variable()],
                {variable(): None},
                [f"{variable()}="],
            ]
        ),
        "env_file": chance.choice(
            ["one.env", ["two.env", "one.env"], [{"path": "none.env", "required": False}], ["none.env"]]
        ),
        "deploy": {"replicas": chance.choice([0, 2, 3, "${A}"])},
        "profiles": [chance.choice(["gpu", "debug"])],
    }
    shares = {"command": 1 if is_whole else 0.4, "profiles": 0.1}
    kept = {key: value for key, value in parts.items() if chance.random() < shares.get(key, 0.4)}
    return kept | ({"image": IMAGE} if is_whole else {})


def project_of(seed):
    """Return the files of a project by name."""
    chance = random.Random(seed)

    def variables():
        return "".join(
            f"{chance.choice(['', 'export '])}VLLM_{name}={chance.choice(VALUES)}\n"
            for name in chance.sample("ABC", 2)
        )

    main, kind = (
        service_of(chance, is_whole=True),
        chance.choice(["plain", "extends", "file", "twin", "include"]),
    )
    document = {"services": {"a": main}}
    files = {
        ".env": "A=2\nE=\nB=${A}1\nQ='4'\n" + chance.choice(["", "VLLM_C=9\n", "COMPOSE_PROFILES=gpu\n"]),
        **{name: variables() for name in ("one.env", "two.env", "sub/one.env", "sub/two.env")},
        "sub/.env": "A=5\nU=6\n",
    }
    if kind == "extends":
        document["services"] = {
            "a": service_of(chance, False) | {"extends": "b"},
            "b": main | {"profiles": ["x"]},
        }
    elif kind == "file":
        document["services"]["a"] = service_of(chance, False) | {
            "extends": {"file": "sub/b.yml", "service": "b"}
        }
        files["sub/b.yml"] = json.dumps({"services": {"b": main}})
    elif kind == "twin":
        document["services"]["b"] = main | chance.choice([{}, {"profiles": ["gpu"]}])
    elif kind == "include":
        files["sub/b.yml"], document = json.dumps(document), {"include": ["sub/b.yml"]}
    if kind != "include" and chance.random() < 0.4:
        files["compose.override.yaml"] = json.dumps({"services": {"a": service_of(chance, False)}})
    return files | {"compose.yaml": json.dumps(document)}


def read_or_none(path):
    try:
        return read_deployment(DeploymentFile(path))
    except InputError:
        return None


@pytest.mark.skipif(not COMPOSE, reason="needs docker-compose on the PATH, which conda-forge has")
@pytest.mark.parametrize("part", range(PARTS))
def test_a_project_is_read_as_compose_resolves_it_or_is_refused(tmp_path, part, record_property):
    seeds, compared, wrong = range(part, PROJECTS, PARTS), 0, []
    for seed in seeds:
        (folder := tmp_path / f"p{seed}" / "sub").mkdir(parents=True)
        for name, text in (files := project_of(seed)).items():
            (folder.parent / name).write_text(text)
        if not (read_directly := read_or_none(folder.parent / "compose.yaml")):
            continue
        done = subprocess.run(
            [COMPOSE, "config", "--format=json"],
            cwd=folder.parent,
            env={"PATH": os.defpath, "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )
        # With no service running, there is no deployment to compare.
        if not done.returncode and not json.loads(done.stdout).get("services"):
            continue
        (resolved := tmp_path / "resolved.json").write_text(done.stdout.replace('"profiles"', '"x-profiles"'))
        compared += 1
        if (read_via_compose := read_or_none(resolved)) != read_directly:
            wrong.append(
                f"seed {seed}: {files}\ncompose: {done.stderr} {read_via_compose}\nkvconform: {read_directly}"
            )
    record_property("compared", compared)
    assert not wrong, f"{len(wrong)} differ:\n" + "\n\n".join(sorted(wrong, key=len)[:3])
    assert compared > len(seeds) / 2, "a reader that refuses most projects would pass too"
