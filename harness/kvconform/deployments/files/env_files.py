"""Files of variables, and the ${NAME} of compose. Docker and compose read such files by different rules."""

import io
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from dotenv.parser import parse_stream

from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles
from kvconform.deployments.files.unknowns import (
    COMPUTED,
    ExternalVariables,
    known_part,
    unknown,
    unknown_in,
    unless_secret,
    uses_its_word,
)
from kvconform.errors import InputError

# A default may hold another variable.
_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{(\w+)(?:(:?[-+?])((?:[^{}]|\{[^{}]*\})*))?\}|(\{))")


def not_there(name: str) -> str:
    shown = PurePosixPath(name).name
    return (
        f"its file of variables {'' if unknown_in(shown) else f'{shown} '}is not there, and could change the "
        "vLLM server. Put a copy beside this file, or an empty file if it only holds secrets."
    )


def docker_env_file(name: str, host: DeclaredProcess, outside: ExternalVariables) -> dict[str, str] | None:
    """Return what `docker run --env-file` sets, or None if the file is not there. Quotes stay in a value."""
    if (assigned := host.disk.variables_outside(name)) is not None:
        return {key: outside.value(key) for key in assigned}
    if (text := host.disk.text_of(name)) is None or unknown_in(text) == COMPUTED:
        return None
    env = {}
    for key, equals, value in (line.lstrip().partition("=") for line in text.splitlines()):
        is_a_variable = re.fullmatch(r"\w+", key)
        if is_a_variable and (found := value if equals else host.env.get(key)) is not None:
            env[key] = unless_secret(key, found)
    return env


def compose_env_file(name: str, disk: VisibleFiles, outside: ExternalVariables) -> dict[str, str] | None:
    """Return the variables of an `env_file` or of .env, or None if the file is not there."""
    if (assigned := disk.variables_outside(name)) is not None:
        return {key: outside.value(key) for key in assigned}
    if (text := disk.text_of(name)) is None:
        return None
    env: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(text)):
        if entry.error:
            raise InputError(f"line {entry.original.line} of {PurePosixPath(name).name} is not NAME=VALUE")
        if not entry.key:
            continue
        written, value = entry.original.string.partition("=")[2].lstrip(), entry.value
        if value is None:
            value = outside.if_set(entry.key)
        elif "\\$" in written:
            value = unknown(entry.key)
        elif not written.startswith("'"):
            outside.budget.spend(len(env))
            value = interpolated(value, replace(outside, given=env | dict(outside.given)))
        if value is not None:
            env[entry.key] = unless_secret(entry.key, value)
    return env


def interpolated(value: Any, outside: ExternalVariables) -> Any:
    """Return a part of a compose file with its variables filled in."""

    def replaced(found: re.Match[str]) -> str:
        dollar, name, operator = found[1], found[2] or found[3], found[4]
        if dollar or found[6]:
            return dollar or unknown(COMPUTED)
        if not operator or operator.endswith("?"):
            return outside.budget.expansion(outside.value(name))
        given = outside.if_set(name)
        if given and not known_part(given):  # it may be empty
            return given
        if uses_its_word(given, operator):
            return str(interpolated(found[5], outside))
        return "" if operator.endswith("+") else outside.budget.expansion(given or "")

    if isinstance(value, dict):
        return {key: interpolated(item, outside) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolated(item, outside) for item in value]
    return _VARIABLE.sub(replaced, value) if isinstance(value, str) else value
