"""Readers for env files, which `docker run` and compose parse differently, and compose's ${NAME} syntax."""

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
    expands_to_word,
    first_unknown,
    hide_if_secret,
    known_part,
    unknown,
)
from kvconform.errors import InputError

# The default in ${NAME:-default} may itself contain a variable.
_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{(\w+)(?:(:?[-+?])((?:[^{}]|\{[^{}]*\})*))?\}|(\{))")


def missing_env_file_message(name: str) -> str:
    """Return the message for an env file that the deployment names, but that cannot be found."""
    shown = PurePosixPath(name).name
    subject = "an env file" if first_unknown(shown) else f"the env file {shown}"
    return (
        f"{subject} is not there, and its variables could change the vLLM server. Put a copy beside the "
        "deployment file, or an empty file if it only holds secrets."
    )


def docker_env_file(name: str, host: DeclaredProcess, external: ExternalVariables) -> dict[str, str] | None:
    """Return the variables of a `docker run --env-file`, or None if it is missing. Values keep any quotes."""
    if (assigned := host.visible_files.variables_outside(name)) is not None:
        return {key: external.value(key) for key in assigned}
    if (text := host.visible_files.text_of(name)) is None or first_unknown(text) == COMPUTED:
        return None
    env = {}
    for key, equals, value in (line.lstrip().partition("=") for line in text.splitlines()):
        found = value if equals else host.env.get(key)
        if re.fullmatch(r"\w+", key) and found is not None:
            env[key] = hide_if_secret(key, found)
    return env


def compose_env_file(
    name: str, visible_files: VisibleFiles, external: ExternalVariables
) -> dict[str, str] | None:
    """Return the variables of an `env_file` or of .env, or None if the file is not there."""
    if (assigned := visible_files.variables_outside(name)) is not None:
        return {key: external.value(key) for key in assigned}
    if (text := visible_files.text_of(name)) is None:
        return None
    env: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(text)):
        if entry.error:
            raise InputError(
                f"line {entry.original.line} of {PurePosixPath(name).name} must have the form NAME=VALUE."
            )
        if not entry.key:
            continue
        raw_value = entry.original.string.partition("=")[2].lstrip()
        value = entry.value
        if value is None:
            value = external.if_set(entry.key)
        elif "\\$" in raw_value:
            value = unknown(entry.key)
        elif not raw_value.startswith("'"):
            external.budget.spend(len(env))
            value = interpolate(value, replace(external, given=env | dict(external.given)))
        if value is not None:
            env[entry.key] = hide_if_secret(entry.key, value)
    return env


def interpolate(value: Any, external: ExternalVariables) -> Any:
    """Return a part of a compose file with its variables filled in."""

    def substitute(found: re.Match[str]) -> str:
        dollar = found[1]
        name = found[2] or found[3]
        operator = found[4]
        if dollar or found[6]:
            return dollar or unknown(COMPUTED)
        if not operator or operator.endswith("?"):
            return external.budget.charge_for(external.value(name))
        given = external.if_set(name)
        # A wholly unknown value may be empty, so whether the default applies is unknown too.
        if given and not known_part(given):
            return given
        if expands_to_word(given, operator):
            return str(interpolate(found[5], external))
        return "" if operator.endswith("+") else external.budget.charge_for(given or "")

    if isinstance(value, dict):
        return {key: interpolate(item, external) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, external) for item in value]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value
