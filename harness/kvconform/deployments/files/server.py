"""Extraction of one vLLM server's flags and environment variables from its declared process."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.unknowns import first_unknown, require_known
from kvconform.errors import InputError
from kvconform.flags import vocabulary
from kvconform.flags.masking import short_hash
from kvconform.flags.parsing import (
    MODEL_FLAG,
    TEMPLATE_FLAG,
    Flag,
    last_flag,
    merge_flags,
    parse_serve_config,
    split_flags,
)
from kvconform.flags.reserved import is_ignored
from kvconform.flags.variables import (
    Variables,
    as_variables,
    as_zero_or_one,
    is_engine_variable,
    lmcache_variables,
    why_left_out,
)
from kvconform.support.directories import cache_dir
from kvconform.support.outputs import write_text
from kvconform.support.yaml_files import yaml_document

_LMCACHE_FILE = "LMCACHE_CONFIG_FILE"


def written_flags(server: DeclaredProcess, overridden: Collection[str]) -> tuple[Flag, ...]:
    """Return a server's flags, merged with those of its --config file. Their values may still be unknown."""
    if server.refusal_reason:
        raise InputError(server.refusal_reason)
    direct = split_flags(server.words[2:], _require_known_word)
    configs = [_read_config_flags(server, flag.values[0]) for flag in direct if flag.name == "--config"]
    for flag in direct:
        # An unknown word after a flag's first value could expand to more flags, so it must be known.
        if is_ignored(flag.setting) or flag.setting in overridden:
            for value in flag.values[1:]:
                require_known(value, flag.name)
    return merge_flags(*configs, [flag for flag in direct if flag.name != "--config"])


def known_flags(
    server: DeclaredProcess, written: Collection[Flag], overridden: Collection[str]
) -> tuple[Flag, ...]:
    """Return a server's flags with known values only, and with its chat template as a local path.

    Raises UnknownValue if the file does not give a value that matters.
    """
    flags = tuple(_require_known_values(written, overridden))
    template = last_flag(flags, TEMPLATE_FLAG)
    return tuple(_resolve_chat_template(server, flag) if flag == template else flag for flag in flags)


def _require_known_word(word: str) -> None:
    require_known(word, "a part of the command line")


def _require_known_values(flags: Collection[Flag], overridden: Collection[str]) -> Iterator[Flag]:
    """Yield the flags, and raise UnknownValue for an unknown value that matters.

    A flag that a weightless server ignores has its value blanked, because the value may be a secret.
    """
    for flag in flags:
        require_known(flag.name, "the name of a flag")
        has_no_effect = is_ignored(flag.setting) or flag.setting in overridden
        if vocabulary.is_known(flag.name) and not has_no_effect:
            option = "--model NAME" if flag.name == MODEL_FLAG else f"--vllm-arg={flag.name}=VALUE"
            for value in flag.values:
                require_known(value, flag.name, f"Give it with {option}.")
        if flag.name == "--served-model-name" and not first_unknown("".join(flag.values)):
            yield flag  # Request logs refer to the model by these names.
        elif is_ignored(flag.setting):
            hashed = short_hash(" ".join(flag.words))
            yield replace(flag, values=("",) if flag.values else (), original_hash=hashed)
        elif not (flag.setting in overridden and first_unknown("".join(flag.values))):
            yield replace(flag, values=tuple(require_known(value, flag.name) for value in flag.values))


def _read_config_flags(server: DeclaredProcess, name: str) -> tuple[Flag, ...]:
    require_known(name.rpartition("/")[2], "--config")
    if (text := server.visible_files.text_of(name)) is None:
        raise InputError(
            f"the server's --config file {Path(name).name} is not there. "
            "Put a copy beside the deployment file."
        )
    path = server.visible_files.path_of(name) or server.visible_files.folder / Path(name).name
    return parse_serve_config(_parse_written_yaml(text, path.name), path)


def _parse_written_yaml(text: str, label: str) -> object:
    """Parse a YAML file that a script may have written. Its values may be unknown, but its keys may not."""
    for line in text.splitlines():
        require_known(line.partition(":")[0].partition("#")[0], f"a line of {label}")
    return yaml_document(text, label)


def _resolve_chat_template(server: DeclaredProcess, flag: Flag) -> Flag:
    """Return a --chat-template flag whose value is a path on this machine, if the template can be found.

    A template whose text is in the deployment file is saved in kvconform's cache, because vLLM takes a path.
    """
    name = "".join(flag.values)
    text = name if "{%" in name else server.visible_files.texts.get(name)
    if text is not None:
        require_known(text, "the chat template")
        path = cache_dir("templates", f"{hashlib.sha256(text.encode()).hexdigest()}.jinja")
        if not path.exists():
            write_text(path, text)
        return replace(flag, values=(str(path),))
    found = server.visible_files.path_of(name)
    return replace(flag, values=(str(found.absolute()),)) if found else flag


def _lmcache_settings(server: DeclaredProcess, flags: Collection[Flag]) -> dict[str, str]:
    """Return the settings in the server's LMCACHE_CONFIG_FILE as the equivalent LMCACHE_* variables."""
    name = server.env.get(_LMCACHE_FILE)
    if not name or not any("LMCache" in word for flag in flags for word in flag.values):
        return {}
    label = Path(require_known(name, _LMCACHE_FILE, f"Give it with --set {_LMCACHE_FILE}=FILE.")).name
    if (text := server.visible_files.text_of(name)) is None:
        raise InputError(
            f"the server's {_LMCACHE_FILE} {label} is not there. Put a copy beside the deployment file."
        )
    if not isinstance(settings := _parse_written_yaml(text, label) or {}, dict):
        raise InputError(f"{label}: an LMCache config must be a mapping of names to values.")
    return lmcache_variables(settings)


def engine_variables(
    server: DeclaredProcess, flags: Collection[Flag], overridden: Collection[str]
) -> Variables:
    """Return a server's vLLM and LMCache variables, including the settings in LMCache's config file.

    As in LMCache, a variable overrides the config file.
    """
    variables = {}
    for name, value in (_lmcache_settings(server, flags) | dict(server.env)).items():
        if not is_engine_variable(name) or name in (*overridden, _LMCACHE_FILE):
            continue
        if why_left_out(name):
            variables[name] = as_zero_or_one(value)
        else:
            variables[name] = require_known(value, name, f"Give it with --set {name}=VALUE.")
    return as_variables(variables)
