"""Case files: finding them, validating them, and expanding their matrix."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvconform.errors import InputError
from kvconform.estimates.releases import parse_version
from kvconform.models.profiles import PROFILE_SUFFIX, Profile, load_profile
from kvconform.support import limits
from kvconform.support.documents import Document, schema, validated
from kvconform.support.files import files_under, user_path
from kvconform.support.yaml_files import read_yaml
from kvconform.traces.readers import trace_files

DEVIATIONS_FILE = "known-deviations.yaml"
# The order here is the order in an id, whatever the file's.
_ID_PREFIXES = {
    "input_tokens": "in",
    "output_tokens": "out",
    "requests": "n",
    "per_gpu_rate": "rate",
    "seed": "seed",
    "block_size": "block",
    "num_blocks": "blocks",
    "prefix_caching": "caching",
    "tp": "tp",
}
_ENGINE_AXES = ("block_size", "num_blocks", "prefix_caching")


@dataclass(frozen=True)
class EngineSettings:
    """None leaves the choice to the engine."""

    block_size: int | None = None
    num_blocks: int | None = None
    max_model_len: int | None = None
    prefix_caching: bool = True


@dataclass(frozen=True)
class LmcacheSettings:
    num_chunks: int | None = None
    gib: float | None = None


@dataclass(frozen=True)
class Case:
    id: str
    path: Path
    profile: Profile = field(repr=False)
    engine: EngineSettings = field(repr=False)
    lmcache: LmcacheSettings | None = field(repr=False)
    spec: Document = field(compare=False, repr=False)
    """The validated file, with this case's matrix values filled in."""

    @property
    def is_fixed(self) -> bool:
        return bool(self.spec["kind"] == "fixed")

    @property
    def has_generated_text(self) -> bool:
        return not self.is_fixed and "base_public" not in self.spec["source"]

    @property
    def tp(self) -> int:
        return int(self.spec.get("tp", 1))

    @property
    def max_model_len(self) -> int:
        return self.engine.max_model_len or self.profile.max_model_len

    @property
    def server_adds_bos(self) -> bool:
        return bool(self.spec.get("server_adds_bos"))

    @property
    def assumed_rules(self) -> str | None:
        version: str | None = self.spec.get("engine", {}).get("assume_rules")
        return version

    @property
    def seed(self) -> int:
        return int(self.spec.get("seed", 0))

    @property
    def source_files(self) -> list[Path]:
        """The local files that the source names. For a base pair, the public one and then the private one."""
        source = self.spec.get("source", {})
        names = source.get("file") or [
            source[key] for key in ("base_public", "base_private") if key in source
        ]
        return [self.file(name) for name in ([names] if isinstance(names, str) else names)]

    @property
    def input_files(self) -> list[Path]:
        """Every local file that the case is made from, which no output may replace."""
        sources = [
            file for path in self.source_files for file in (trace_files([path]) if path.is_dir() else [path])
        ]
        log = [self.file(self.spec["scheduler_log"]["file"])] if "scheduler_log" in self.spec else []
        return [self.path, *filter(None, [self.profile.path]), *sources, *log]

    def file(self, name: str) -> Path:
        return self.path.parent / user_path(name)


def load_cases(paths: Iterable[Path]) -> list[Case]:
    """Every case in these files and folders."""
    cases: dict[str, Case] = {}
    for path in paths:
        files = case_files(path) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: no case files (*.yaml) are here. `kvconform init` writes some.")
        for case in itertools.chain.from_iterable(map(_read_cases, files)):
            # Snapshots are named by id, and some file systems ignore case.
            if other := cases.get(case.id.lower()):
                raise InputError(
                    f"{case.path}: the id {case.id} is also that of {other.path}. Give one a name."
                )
            cases[case.id.lower()] = case
    return list(cases.values())


def case_files(folder: Path) -> list[Path]:
    files = [path for path in files_under(folder) if not path.name.startswith(".")]
    for path in files:
        if path.is_symlink() and not path.exists() and not path.suffix:
            raise InputError(f"{path}: this link leads nowhere, and may stand for a folder of cases")
    return [
        path
        for path in files
        if path.suffix.lower() in (".yaml", ".yml")
        and not path.name.endswith(PROFILE_SUFFIX)
        and path.name != DEVIATIONS_FILE
    ]


def _read_cases(path: Path) -> Iterator[Case]:
    document = validated(read_yaml(path), "case", path)
    name = document.get("name", path.stem)
    if not re.match(schema("case")["properties"]["name"]["pattern"], name):
        raise InputError(f"{path}: this file name cannot be part of a test id. Give the case a name.")
    matrix = document.pop("matrix", {})
    if (size := math.prod(map(len, matrix.values()))) > limits.MATRIX_CASES:
        raise InputError(f"{path}: matrix: {size:,} cases, over the limit of {limits.MATRIX_CASES:,}")
    for axis in matrix:
        if axis in (document.get("engine", {}) if axis in _ENGINE_AXES else document):
            raise InputError(f"{path}: matrix.{axis}: also given outside the matrix. Keep one.")
    for combination in itertools.product(*matrix.values()):
        yield _one_case(path, name, document, dict(zip(matrix, combination, strict=True)))


def _one_case(path: Path, name: str, document: Document, chosen: dict[str, Any]) -> Case:
    engine = document.get("engine", {}) | {axis: chosen[axis] for axis in _ENGINE_AXES if axis in chosen}
    spec = document | {axis: value for axis, value in chosen.items() if axis not in _ENGINE_AXES}
    spec = validated(spec | {"engine": engine}, "case", path)
    try:
        profile = load_profile(spec["model"], path.parent)
        for version in filter(None, [engine.get("assume_rules"), spec.get("scheduler_log", {}).get("vllm")]):
            parse_version(version)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if engine.get("max_model_len", 0) > profile.max_model_len:
        raise InputError(
            f"{path}: engine.max_model_len: over {profile.name}'s {profile.max_model_len} tokens"
        )
    suffixes = [prefix + _in_id(chosen[axis]) for axis, prefix in _ID_PREFIXES.items() if axis in chosen]
    return Case(
        id="-".join([profile.name, spec["kind"], name, *suffixes]),
        path=path,
        profile=profile,
        engine=EngineSettings(**{key: value for key, value in engine.items() if key != "assume_rules"}),
        lmcache=LmcacheSettings(**spec["lmcache"]) if "lmcache" in spec else None,
        spec=spec,
    )


def _in_id(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)
