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
    def construct_document(self, node: Any) -> Any:
        """Measured before anything is built, since building merges copies what aliases stand for."""
        if _values_in(node, {}) > limits.YAML_VALUES:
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
    text, yaml = whole_text(path, limits.YAML_CHARACTERS), YAML(typ="safe", pure=True)
    yaml.Constructor = _MeasuringConstructor
    try:
        # Parsing that many values takes long, and counting what separates them does not.
        if text.count(",") + text.count("\n") > limits.YAML_VALUES:
            raise _TooLarge
        document = yaml.load(text)
    except _TooLarge:
        raise InputError(
            f"{path}: too large: it expands past the limit of {limits.YAML_VALUES:,} values"
        ) from None
    except RecursionError:
        raise _too_deep(path) from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem or error.context}") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if document is None:
        raise InputError(f"{path}: the file is empty")
    return _plain(document, (), path, keeps_floats)


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: its depth is past the limit of {limits.NESTING} levels")


def _plain(value: Any, keys: tuple[str, ...], path: Path, keeps_floats: str | None) -> Any:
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
