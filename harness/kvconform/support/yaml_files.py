"""Reads YAML within the size limits, and writes YAML."""

import io
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.files import read_whole_text


class _TooLarge(Exception):
    """A YAML file has more values than the limit, once its aliases are expanded."""


class _MeasuringConstructor(SafeConstructor):
    """A YAML constructor that refuses documents which expand to too many values."""

    values: float = 0
    """The number of values in all the documents that were read so far."""

    def construct_document(self, node: Any) -> Any:
        """Count a document's values, and then build it.

        Counting comes first, because building a merge key (<<) copies whatever its aliases stand for.
        """
        self.values += _count_values(node, {})
        if self.values > limits.YAML_VALUES:
            raise _TooLarge
        return super().construct_document(node)


def _count_values(node: Node, counts: dict[int, float]) -> float:
    """Return the number of values in a node with its aliases expanded. `counts` caches it for each node."""
    if id(node) not in counts:
        counts[id(node)] = math.inf  # An alias inside its own anchor expands without end.
        parts = () if isinstance(node, ScalarNode) else node.value
        parts = itertools.chain(*parts) if isinstance(node, MappingNode) else parts
        counts[id(node)] = 1 + sum(_count_values(part, counts) for part in parts)
    return counts[id(node)]


def read_yaml(path: Path, keep_floats_under: str | None = None) -> Any:
    """Return the single document of a YAML file.

    A whole float such as 512.0 becomes the integer 512, except under the key `keep_floats_under`.
    """
    return yaml_document(read_whole_text(path, limits.YAML_CHARACTERS), path, keep_floats_under)


def yaml_document(text: str, path: Path | str, keep_floats_under: str | None = None) -> Any:
    """Parse YAML text that must have exactly one document. `path` names it in errors."""
    document, *others = yaml_documents(text, path, keep_floats_under)
    if others:
        raise InputError(
            f"{path}: it holds {1 + len(others)} YAML documents, and one is expected. "
            "Keep one, or give each its own file."
        )
    return document


def yaml_documents(text: str, path: Path | str, keep_floats_under: str | None = None) -> list[Any]:
    """Parse YAML text, and return its documents that are not empty. `path` names it in errors."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _MeasuringConstructor
    try:
        # Counting separators is fast, while parsing that many values would take long.
        if text.count(",") + text.count("\n") > limits.YAML_VALUES:
            raise _TooLarge
        documents = [document for document in yaml.load_all(text) if document is not None]
    except _TooLarge:
        raise InputError(
            f"{path}: the YAML expands past the limit of {limits.YAML_VALUES:,} values. "
            "Make it smaller, or use fewer aliases."
        ) from None
    except RecursionError:
        raise _depth_error(path) from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        # The value is cut from the message, because it may be a secret.
        cause = (error.problem or error.context).partition(" with value")[0]
        raise InputError(f"{path}, line {line}: not valid YAML: {cause}") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if not documents:
        raise InputError(f"{path}: the file is empty")
    return [_normalize(document, (), path, keep_floats_under) for document in documents]


def _depth_error(path: Path | str) -> InputError:
    return InputError(
        f"{path}: its depth is past the limit of {limits.NESTING} levels. "
        "Nest its lists and mappings less deeply."
    )


def _normalize(value: Any, keys: tuple[str, ...], path: Path | str, keep_floats_under: str | None) -> Any:
    """Return a copy of a value with aliases expanded, keys as strings, and whole floats as integers."""
    if len(keys) > limits.NESTING:
        raise _depth_error(path)
    if isinstance(value, dict):
        return {
            str(name): _normalize(item, (*keys, str(name)), path, keep_floats_under)
            for name, item in value.items()
        }
    key = keys[-1] if keys else ""
    if isinstance(value, list):
        return [_normalize(item, (*keys, key), path, keep_floats_under) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{path}: {key}: {value} is not a finite number")
    if isinstance(value, float) and value.is_integer() and keep_floats_under not in keys:
        return int(value)
    return value


def yaml_text(document: Mapping[str, object], block: bool = False) -> str:
    """Return a document as YAML. Lists and mappings of scalars go on one line, unless `block` is set."""
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.default_flow_style = False if block else None
    yaml.width = 2**20
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()
