"""Case files: finding them, validating them, and expanding their matrix."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import convert

from kvconform.cases import keys
from kvconform.cases.case import Case
from kvconform.cases.engine import GUESS_ENDS, engine_of
from kvconform.connectors.base import KINDS
from kvconform.connectors.in_engine import InProcessConnector, Offloading
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.files.fleet import DescribedDeployment
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    TEMPLATE_FLAG,
    last_of,
)
from kvconform.load import Load
from kvconform.models.profiles import PROFILE_SUFFIX
from kvconform.releases import parse_version
from kvconform.support import limits
from kvconform.support.directories import BUILT_IN_CASES
from kvconform.support.documents import Document, schema, validated
from kvconform.support.files import files_under, user_path
from kvconform.support.yaml_files import read_yaml

DEVIATIONS_FILE = "known-deviations.yaml"
POLICY_FILE = "policy.yaml"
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
_TEXT_KEYS = ("synthesize", "seed", "server_adds_bos", "dataset")
_NOT_UNDER_LOAD = ("dataset", "concurrency", "latency", "aborts", "kv_events", "never_shared")


def load_cases(paths: Iterable[Path], other_file: Path | None = None) -> list[Case]:
    """Every case in these files and folders. `other_file` replaces the deployment file that they name."""
    cases: dict[str, Case] = {}
    for path in paths:
        files = case_files(path) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: no case files (*.yaml) are here. `kvconform init` writes some.")
        for case in _read_files(files, other_file):
            # Snapshots are named by id, and some file systems ignore case.
            if other := cases.get(case.id.lower()):
                raise InputError(
                    f"{case.path}: the id {case.id} is also that of {other.path}. Give one a name."
                )
            cases[case.id.lower()] = case
    named = {case.deployment_file.resolve() for case in cases.values() if case.deployment_file}
    if other_file and len(named) != 1:
        raise InputError(
            f"{other_file} is to replace the deployment file of the cases, "
            f"and they name {len(named) or 'none'}. "
            "`kvconform init --config FILE` writes cases for one, and --cases chooses them."
        )
    return list(cases.values())


def is_case(document: object) -> bool:
    return isinstance(document, dict) and "kind" in document and "apiVersion" not in document


def is_policy(path: Path) -> bool:
    """A case of this name, or a config file of vllm serve, is none."""
    document = read_yaml(path) if path.name.endswith(POLICY_FILE) and path.is_file() else None
    return isinstance(document, dict) and "version" in document and not {"kind", "model"} & document.keys()


def _read_files(files: list[Path], other_file: Path | None) -> list[Case]:
    """A deployment file may lie among the cases that name it."""
    documents, unread = {}, {}
    for file in files:
        try:
            documents[file] = read_yaml(file)
        except InputError as error:
            unread[file] = error
    cases = [
        case
        for file, document in documents.items()
        if is_case(document)
        for case in _cases_in(document, file, other_file)
    ]
    configs = {config.resolve() for case in cases for config in case.config_files}
    for file in files:
        if file.resolve() not in configs and not is_case(documents.get(file)):
            if file in unread:
                raise unread[file]
            validated(documents[file], "case", file)
    return cases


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
        and not is_policy(path)
    ]


def _cases_in(document: Document, path: Path, other_file: Path | None) -> Iterator[Case]:
    _validate(document, path)
    name = document.get("name", path.stem)
    if not re.match(schema("case")["properties"]["name"]["pattern"], name):
        raise InputError(f"{path}: this file name cannot be part of a test id. Give the case a name.")
    matrix = document.get("matrix", {})
    document = {key: value for key, value in document.items() if key != "matrix"}
    if (size := math.prod(map(len, matrix.values()))) > limits.MATRIX_CASES:
        raise InputError(f"{path}: matrix: {size:,} cases, over the limit of {limits.MATRIX_CASES:,}")
    for axis in matrix:
        if axis in (document.get("engine", {}) if axis in _ENGINE_AXES else document):
            raise InputError(f"{path}: matrix.{axis}: also given outside the matrix. Keep one.")
    for combination in itertools.product(*matrix.values()):
        chosen = dict(zip(matrix, combination, strict=True))
        engine = document.get("engine", {}) | {axis: chosen[axis] for axis in _ENGINE_AXES if axis in chosen}
        others = {axis: value for axis, value in chosen.items() if axis not in _ENGINE_AXES}
        _validate(filled := document | others | {"engine": engine}, path)
        suffixes = [prefix + _in_id(chosen[axis]) for axis, prefix in _ID_PREFIXES.items() if axis in chosen]
        try:
            yield from _at_each_end(path, "-".join([filled["kind"], name, *suffixes]), filled, other_file)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _validate(document: Document, path: Path) -> None:
    """A kind of tier that the schema does not name takes the same capacities as LMCache."""
    unlisted = KINDS.keys() - schema("case")["properties"].keys()
    like = {
        key: (Offloading if issubclass(KINDS[key], InProcessConnector) else LmcacheServer).key
        for key in unlisted
    }
    validated({like.get(key, key): value for key, value in document.items()}, "case", path)


def _at_each_end(path: Path, name: str, document: Document, other_file: Path | None) -> Iterator[Case]:
    """A cache whose size is a guess makes two cases."""
    if document["engine"].get("cache") != "guess":
        yield _case(path, name, document, other_file)
        return
    for end in GUESS_ENDS:
        yield _case(
            path, f"{name}-{end}", document | {"engine": document["engine"] | {"cache": end}}, other_file
        )


def _case(path: Path, name: str, document: Document, other_file: Path | None) -> Case:
    engine = engine_of(document, path.parent, other_file)
    deployment = replace(engine.deployment, reserved_for=name if document.get("aborts") else None)
    if "load" in document and (unused := [key for key in _NOT_UNDER_LOAD if key in document]):
        note = f"These keys have no effect under load: {', '.join(unused)}."
        deployment = replace(deployment, notes=(*deployment.notes, note))
    rules = document["engine"].get("assume_rules")
    log = convert(document.get("scheduler_log"), keys.SchedulerLogKey | None)
    for version in filter(None, [rules, log.vllm if log else None]):
        parse_version(version)
    is_fixed = document["kind"] == "fixed"
    case = Case(
        id=f"{deployment.profile.name}-{name}",
        path=path,
        deployment=deployment,
        requests=convert(document, keys.FixedKeys) if is_fixed else convert(document, keys.TraceKeys),
        source=None if is_fixed else _source(document),
        seed=document.get("seed", 0),
        server_adds_bos=document.get("server_adds_bos", False),
        dataset=document.get("dataset"),
        snapshot=document.get("snapshot", True),
        assumed_rules=rules,
        concurrency=document.get("concurrency"),
        latency=convert(document.get("latency", {} if is_fixed else None), keys.LatencyKey | None),
        scheduler_log=log,
        expect=convert(document.get("expect", {}), keys.Expectations),
        config_files=engine.files,
        api=document.get("api", "completions"),
        is_balanced=deployment.dp > 1 and document.get("routing", "balancer") == "balancer",
        aborts=tuple(document.get("aborts", ())),
        asks_for_logprobs="logprobs" in document.get("never_shared", ()),
        load=_load(document["load"], engine.described) if "load" in document else None,
        deployment_file=path.parent / user_path(document["engine"]["config"])
        if "config" in document["engine"]
        else None,
        image=engine.described.image,
        is_advisory=document.get("cost") == "advisory",
    )
    if "routing" in document and deployment.dp == 1:
        raise InputError("routing: applies to several ranks. Give the case dp: 2 or more.")
    return _with_chat_template(case, document.get("chat_template"))


def _load(stated: Document, described: DescribedDeployment) -> Load:
    routing = described.routing if described.replicas > 1 else None
    counts = {"replicas": described.replicas, "prefill_replicas": described.prefill_replicas}
    return convert(counts | {"routing": routing} | stated, Load)


def _with_chat_template(case: Case, name: str | None) -> Case:
    """A team's --chat-template matters only to a case that reads text or sends images."""
    if (
        case.api != "completions"
        and not case.sends_its_text
        and all(path.exists() for path in case.source_files)
    ):
        raise InputError(f"api: {case.api} needs a source that holds messages, and no synthesize")
    if case.dataset and case.sends_its_text:
        raise InputError("dataset: applies to generated prompts, and this source brings its own")
    flag = last_of(case.deployment.flags, TEMPLATE_FLAG)
    name = name or (flag.values[0] if flag and flag.values else None)
    chats = (case.api != "completions" and case.reads_text) or case.deployment.takes_images
    if not (chats or (name and case.reads_text)):
        return case
    flags = tuple(one for one in case.deployment.flags if one != flag)
    template = case.file(name).absolute() if name else None
    return replace(
        case, deployment=replace(case.deployment, flags=flags, chats=chats, chat_template=template)
    )


def _source(document: Document) -> keys.Source:
    source = document["source"]
    if "generator" in source:
        parameters = {name: value for name, value in source.items() if name != "generator"}
        return keys.GeneratedSource(source["generator"], parameters)
    if "base_public" in source:
        if unusable := [key for key in _TEXT_KEYS if key in document]:
            raise InputError(f"{unusable[0]}: applies to generated prompts, and a base pair brings its own")
        return convert(source, keys.BasePairSource)
    return convert(source, keys.InlineSource) if "requests" in source else convert(source, keys.FileSource)


def _in_id(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def names_cases(path: Path, default: Path, has_cases: bool) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".yaml", ".yml")
    if not any(next(path.rglob(pattern), None) for pattern in ("test_*.py", "*_test.py")):
        if not case_files(path):
            raise InputError(f"{path}: holds neither case files (*.yaml) nor tests")
        return True
    holds_default = default.is_dir() and default.resolve().is_relative_to(path.resolve())
    if not (has_cases or holds_default) and case_files(path):
        raise InputError(f"{path}: holds both tests and YAML files. Say where the cases are with --cases.")
    return False


def case_paths(names: Sequence[str], here: Path) -> list[Path]:
    """From --cases, else the team's own, else the built-in ones."""
    default = here / "cases" if has_own_cases(here) else BUILT_IN_CASES
    return [here / user_path(name) for name in names] or [default]


def has_own_cases(folder: Path) -> bool:
    """A link that leads nowhere must be an error, and not a silent run of the built-in cases."""
    path = folder / "cases"
    return path.is_dir() or (path.is_symlink() and not path.exists())
