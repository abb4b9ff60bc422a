"""YAML in, within the limits, and YAML out."""

import io
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml as libyaml
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.files import whole_text


def read_yaml(path: Path, keeps_floats: str | None = None) -> Any:
    """512.0 becomes 512, except under the key `keeps_floats`."""
    text = whole_text(path, limits.YAML_CHARACTERS)
    try:
        _refuse_oversized(text, path)
        document = YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem or error.context}") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if document is None:
        raise InputError(f"{path}: the file is empty")
    return _plain(document, (), path, keeps_floats)


def _refuse_oversized(text: str, path: Path) -> None:
    """Measured before anything is built, since building merges copies what aliases stand for."""
    try:
        _measure(libyaml.parse(text, libyaml.CSafeLoader), path)  # twenty times as fast, but YAML 1.1
    except libyaml.YAMLError:
        _measure(YAML(typ="safe", pure=True).parse(text), path)


def _measure(events: Iterable[Any], path: Path) -> None:
    values = 0.0
    sizes: dict[str | None, float] = {}  # by anchor
    open_collections: list[tuple[str | None, float]] = []
    for event in events:
        match type(event).__name__:
            case "ScalarEvent":
                sizes[event.anchor] = 1
                values += 1
            case "AliasEvent":
                values += sizes.get(event.anchor, 1)
            case "MappingStartEvent" | "SequenceStartEvent":
                sizes[event.anchor] = math.inf  # an alias inside its own anchor never ends
                open_collections.append((event.anchor, values))
                values += 1
            case "MappingEndEvent" | "SequenceEndEvent":
                anchor, before = open_collections.pop()
                sizes[anchor] = values - before
        if values > limits.YAML_VALUES:
            raise InputError(f"{path}: too large: it expands past the limit of {limits.YAML_VALUES:,} values")
        _refuse_deep(len(open_collections), path)


def _refuse_deep(depth: int, path: Path) -> None:
    if depth > limits.NESTING:
        raise InputError(f"{path}: its depth is past the limit of {limits.NESTING} levels")


def _plain(value: Any, keys: tuple[str, ...], path: Path, keeps_floats: str | None) -> Any:
    """A copy with aliases expanded."""
    _refuse_deep(len(keys), path)
    if isinstance(value, dict):
        return {
            str(name): _plain(item, (*keys, str(name)), path, keeps_floats) for name, item in value.items()
        }
    key = keys[-1] if keys else ""
    if isinstance(value, list):
        return [_plain(item, (*keys, key), path, keeps_floats) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{path}: {key}: {value} is not a finite number")
    return (
        int(value) if isinstance(value, float) and value.is_integer() and keeps_floats not in keys else value
    )


def yaml_text(document: Mapping[str, object], block: bool = False) -> str:
    """Lists and mappings of plain values go on one line, unless `block`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.default_flow_style = False if block else None
    yaml.width = 2**20
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()
