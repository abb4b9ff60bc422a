"""Finding and validating case files, and expanding each file's matrix into cases."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import convert

from kvconform.cases import keys
from kvconform.cases.case import Case
from kvconform.cases.engine import GUESS_ENDS, parse_load, read_engine_key
from kvconform.connectors.base import CONNECTOR_KINDS
from kvconform.connectors.in_engine import InProcessConnector, Offloading
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    TEMPLATE_FLAG,
    last_flag,
)
from kvconform.models.profiles import PROFILE_SUFFIX
from kvconform.releases import parse_version
from kvconform.support import limits
from kvconform.support.directories import BUILT_IN_CASES
from kvconform.support.documents import Document, schema, validate_document
from kvconform.support.files import files_under, user_path
from kvconform.support.yaml_files import read_yaml

DEVIATIONS_FILE = "known-deviations.yaml"
POLICY_FILE = "policy.yaml"
# A case id lists its matrix values in this order, regardless of their order in the case file.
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
_GENERATED_TEXT_KEYS = ("synthesize", "seed", "server_adds_bos", "dataset")
_IGNORED_UNDER_LOAD = ("dataset", "concurrency", "latency", "aborts", "kv_events", "never_shared")


def load_cases(paths: Iterable[Path], replacement_file: Path | None = None) -> list[Case]:
    """Load every case in these files and folders.

    `replacement_file` replaces the deployment file they name.
    """
    cases: dict[str, Case] = {}
    for path in paths:
        files = case_files(path) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: no case files (*.yaml) are here. `kvconform init` writes some.")
        for case in _read_files(files, replacement_file):
            # Snapshot files are named after the id, and some file systems are case-insensitive.
            if other := cases.get(case.id.lower()):
                raise InputError(
                    f"{case.path}: the id {case.id} is also that of {other.path}. "
                    "Give one of the cases a different `name`."
                )
            cases[case.id.lower()] = case
    deployment_files = {case.deployment_file.resolve() for case in cases.values() if case.deployment_file}
    if replacement_file and len(deployment_files) != 1:
        raise InputError(
            f"{replacement_file} can replace the deployment file of the cases only if they name exactly one, "
            f"but they name {len(deployment_files) or 'none'}. Write cases for one deployment file with "
            "`kvconform init --config FILE`, and select them with --cases."
        )
    return list(cases.values())


def is_case(document: object) -> bool:
    """Return whether a YAML document is a case. A Kubernetes manifest also has a `kind`, but is not one."""
    return isinstance(document, dict) and "kind" in document and "apiVersion" not in document


def is_policy(path: Path) -> bool:
    """Return whether a file is a gate policy, and not a case or a `vllm serve` config with such a name."""
    document = read_yaml(path) if path.name.endswith(POLICY_FILE) and path.is_file() else None
    return isinstance(document, dict) and "version" in document and not {"kind", "model"} & document.keys()


def _read_files(files: list[Path], replacement_file: Path | None) -> list[Case]:
    """Load the cases in these files.

    A file that is no case is an error, unless a case uses it as its config.
    """
    documents, read_errors = {}, {}
    for file in files:
        try:
            documents[file] = read_yaml(file)
        except InputError as error:
            read_errors[file] = error
    cases = [
        case
        for file, document in documents.items()
        if is_case(document)
        for case in _expand_matrix(document, file, replacement_file)
    ]
    configs = {config.resolve() for case in cases for config in case.config_files}
    for file in files:
        if file.resolve() not in configs and not is_case(documents.get(file)):
            if file in read_errors:
                raise read_errors[file]
            validate_document(documents[file], "case", file)
    return cases


def case_files(folder: Path) -> list[Path]:
    """Return the YAML files under a folder, except for profiles, policies and the known deviations."""
    files = [path for path in files_under(folder) if not path.name.startswith(".")]
    for path in files:
        if path.is_symlink() and not path.exists() and not path.suffix:
            raise InputError(
                f"{path}: this link leads nowhere, and may have pointed to a folder of cases. "
                "Fix or remove the link."
            )
    return [
        path
        for path in files
        if path.suffix.lower() in (".yaml", ".yml")
        and not path.name.endswith(PROFILE_SUFFIX)
        and path.name != DEVIATIONS_FILE
        and not is_policy(path)
    ]


def _expand_matrix(document: Document, path: Path, replacement_file: Path | None) -> Iterator[Case]:
    _validate(document, path)
    name = document.get("name", path.stem)
    if not re.match(schema("case")["properties"]["name"]["pattern"], name):
        raise InputError(f"{path}: this file name cannot be part of a test id. Give the case a `name`.")
    matrix = document.get("matrix", {})
    document = {key: value for key, value in document.items() if key != "matrix"}
    size = math.prod(map(len, matrix.values()))
    if size > limits.MATRIX_CASES:
        raise InputError(
            f"{path}: matrix: {size:,} cases, over the limit of {limits.MATRIX_CASES:,}. List fewer values."
        )
    for axis in matrix:
        if axis in (document.get("engine", {}) if axis in _ENGINE_AXES else document):
            raise InputError(f"{path}: matrix.{axis}: also given outside the matrix. Remove one of the two.")
    for combination in itertools.product(*matrix.values()):
        chosen = dict(zip(matrix, combination, strict=True))
        engine = document.get("engine", {}) | {axis: chosen[axis] for axis in _ENGINE_AXES if axis in chosen}
        others = {axis: value for axis, value in chosen.items() if axis not in _ENGINE_AXES}
        filled = document | others | {"engine": engine}
        _validate(filled, path)
        suffixes = [
            prefix + _id_text(chosen[axis]) for axis, prefix in _ID_PREFIXES.items() if axis in chosen
        ]
        try:
            yield from _expand_cache_guess(
                path, "-".join([filled["kind"], name, *suffixes]), filled, replacement_file
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _validate(document: Document, path: Path) -> None:
    """Validate a case against its schema.

    A KV connector that the schema does not list is validated as `offload` if it runs in the engine's process,
    and otherwise as `lmcache`.
    """
    unlisted = CONNECTOR_KINDS.keys() - schema("case")["properties"].keys()
    schema_keys = {
        key: (Offloading if issubclass(CONNECTOR_KINDS[key], InProcessConnector) else LmcacheServer).key
        for key in unlisted
    }
    validate_document({schema_keys.get(key, key): value for key, value in document.items()}, "case", path)


def _expand_cache_guess(
    path: Path, name: str, document: Document, replacement_file: Path | None
) -> Iterator[Case]:
    """Yield one case, or for `engine.cache: guess` a case for each end of the guessed range."""
    if document["engine"].get("cache") != "guess":
        yield _build_case(path, name, document, replacement_file)
        return
    for end in GUESS_ENDS:
        yield _build_case(
            path,
            f"{name}-{end}",
            document | {"engine": document["engine"] | {"cache": end}},
            replacement_file,
        )


def _build_case(path: Path, name: str, document: Document, replacement_file: Path | None) -> Case:
    engine = read_engine_key(document, path.parent, replacement_file)
    deployment = replace(engine.deployment, reserved_for=name if document.get("aborts") else None)
    if "load" in document and (unused := [key for key in _IGNORED_UNDER_LOAD if key in document]):
        note = f"These keys have no effect under load: {', '.join(unused)}."
        deployment = replace(deployment, notes=(*deployment.notes, note))
    rules = document["engine"].get("assume_rules")
    log = convert(document.get("scheduler_log"), keys.SchedulerLogKey | None)
    for version in filter(None, [rules, log.vllm if log else None]):
        parse_version(version)
    is_fixed = document["kind"] == "fixed"
    config_name = document["engine"].get("config")
    case = Case(
        id=f"{deployment.profile.name}-{name}",
        path=path,
        deployment=deployment,
        requests=convert(document, keys.FixedKeys) if is_fixed else convert(document, keys.TraceKeys),
        source=None if is_fixed else _parse_source(document),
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
        uses_dp_balancer=deployment.dp > 1 and document.get("routing", "balancer") == "balancer",
        aborts=tuple(document.get("aborts", ())),
        asks_for_logprobs="logprobs" in document.get("never_shared", ()),
        load=parse_load(document, engine) if "load" in document else None,
        deployment_file=None if config_name is None else path.parent / user_path(config_name),
        image=engine.described.image,
        is_advisory=document.get("cost") == "advisory",
    )
    if "routing" in document and deployment.dp == 1:
        raise InputError("routing: applies to several data-parallel ranks. Give the case dp: 2 or more.")
    return _apply_chat_template(case, document.get("chat_template"))


def _apply_chat_template(case: Case, name: str | None) -> Case:
    """Return the case with its chat template set, after checking that `api` and `dataset` suit its source.

    The template is the file `name`, or else the one in --chat-template. It matters only to a case that reads
    text or sends images.
    """
    if (
        case.api != "completions"
        and not case.sends_source_text
        and all(path.exists() for path in case.source_files)
    ):
        raise InputError(
            f"api: {case.api} needs a source that holds messages, and no `synthesize`. "
            "Change the source, or remove `api`."
        )
    if case.dataset and case.sends_source_text:
        raise InputError(
            "dataset: applies to generated prompts, but this source has prompt text. Remove the key."
        )
    template_flag = last_flag(case.deployment.flags, TEMPLATE_FLAG)
    name = name or (template_flag.values[0] if template_flag and template_flag.values else None)
    chats = (case.api != "completions" and case.reads_text) or case.deployment.takes_images
    if not (chats or (name and case.reads_text)):
        return case
    flags = tuple(flag for flag in case.deployment.flags if flag != template_flag)
    template = case.file(name).absolute() if name else None
    return replace(
        case, deployment=replace(case.deployment, flags=flags, uses_chat=chats, chat_template=template)
    )


def _parse_source(document: Document) -> keys.Source:
    source = document["source"]
    if "generator" in source:
        parameters = {name: value for name, value in source.items() if name != "generator"}
        return keys.GeneratedSource(source["generator"], parameters)
    if "base_public" in source:
        if unusable := [key for key in _GENERATED_TEXT_KEYS if key in document]:
            raise InputError(
                f"{unusable[0]}: applies to generated prompts, but a base pair already has prompts. "
                "Remove the key."
            )
        return convert(source, keys.BasePairSource)
    return convert(source, keys.InlineSource) if "requests" in source else convert(source, keys.FileSource)


def _id_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)


def is_case_path(path: Path, default: Path, has_cases: bool) -> bool:
    """Return whether a command-line path names cases rather than pytest tests.

    `default` is the default folder of cases, and `has_cases` says whether --cases was given. A folder with
    neither cases nor tests is an error, and so is one with both, unless the cases are known to be elsewhere
    or in `default`.
    """
    if not path.is_dir():
        return path.suffix.lower() in (".yaml", ".yml")
    if not any(next(path.rglob(pattern), None) for pattern in ("test_*.py", "*_test.py")):
        if not case_files(path):
            raise InputError(f"{path}: holds neither case files (*.yaml) nor tests. Check the path.")
        return True
    holds_default = default.is_dir() and default.resolve().is_relative_to(path.resolve())
    if not (has_cases or holds_default) and case_files(path):
        raise InputError(f"{path}: holds both tests and YAML files. Say where the cases are with --cases.")
    return False


def case_paths(names: Sequence[str], here: Path) -> list[Path]:
    """Return the paths given with --cases, or else the user's ./cases folder, or else the built-in cases."""
    default = here / "cases" if has_cases_folder(here) else BUILT_IN_CASES
    return [here / user_path(name) for name in names] or [default]


def has_cases_folder(folder: Path) -> bool:
    """Return whether a folder has a `cases` subfolder.

    A broken link of that name counts, so that it causes an error instead of a silent run of the built-in
    cases.
    """
    path = folder / "cases"
    return path.is_dir() or (path.is_symlink() and not path.exists())
