"""YAML in, within the limits, and YAML out."""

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
from kvconform.support.files import whole_text


class _TooLarge(Exception):
    pass


class _MeasuringConstructor(SafeConstructor):
    values: float = 0
    """Of all the documents so far."""

    def construct_document(self, node: Any) -> Any:
        """Measured before anything is built, since building merges copies what aliases stand for."""
        self.values += _values_in(node, {})
        if self.values > limits.YAML_VALUES:
            raise _TooLarge
        return super().construct_document(node)


def _values_in(node: Node, known: dict[int, float]) -> float:
    if id(node) not in known:
        known[id(node)] = math.inf  # an alias inside its own anchor never ends
        parts = () if isinstance(node, ScalarNode) else node.value
        parts = itertools.chain(*parts) if isinstance(node, MappingNode) else parts
        known[id(node)] = 1 + sum(_values_in(part, known) for part in parts)
    return known[id(node)]


def read_yaml(path: Path, keeps_floats: str | None = None) -> Any:
    """512.0 becomes 512, except under the key `keeps_floats`."""
    return yaml_document(whole_text(path, limits.YAML_CHARACTERS), path, keeps_floats)


def yaml_document(text: str, path: Path | str, keeps_floats: str | None = None) -> Any:
    document, *others = yaml_documents(text, path, keeps_floats)
    if others:
        raise InputError(f"{path}: it holds {1 + len(others)} YAML documents, and one is expected")
    return document


def yaml_documents(text: str, path: Path | str, keeps_floats: str | None = None) -> list[Any]:
    """Those that are not empty."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _MeasuringConstructor
    try:
        # Parsing that many values takes long, and counting what separates them does not.
        if text.count(",") + text.count("\n") > limits.YAML_VALUES:
            raise _TooLarge
        documents = [document for document in yaml.load_all(text) if document is not None]
    except _TooLarge:
        raise InputError(
            f"{path}: too large: it expands past the limit of {limits.YAML_VALUES:,} values"
        ) from None
    except RecursionError:
        raise _too_deep(path) from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        cause = (error.problem or error.context).partition(" with value")[0]  # which may be a secret
        raise InputError(f"{path}, line {line}: not valid YAML: {cause}") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if not documents:
        raise InputError(f"{path}: the file is empty")
    return [_plain(document, (), path, keeps_floats) for document in documents]


def _too_deep(path: Path | str) -> InputError:
    return InputError(f"{path}: its depth is past the limit of {limits.NESTING} levels")


def _plain(value: Any, keys: tuple[str, ...], path: Path | str, keeps_floats: str | None) -> Any:
    """A copy with aliases expanded."""
    if len(keys) > limits.NESTING:
        raise _too_deep(path)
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
