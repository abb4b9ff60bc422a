"""One vLLM server's flags and variables, from the process that a file would start."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.unknowns import require_known, unknown_in
from kvconform.errors import InputError
from kvconform.flags import vocabulary
from kvconform.flags.masking import short_hash
from kvconform.flags.parsing import (
    MODEL_FLAG,
    TEMPLATE_FLAG,
    Flag,
    flags_in_config,
    last_of,
    merged,
    split_flags,
)
from kvconform.flags.reserved import is_ignored
from kvconform.flags.variables import (
    Variables,
    as_variables,
    is_engines,
    lmcache_variables,
    off_or_on,
    why_left_out,
)
from kvconform.support.directories import cache_dir
from kvconform.support.outputs import write_text
from kvconform.support.yaml_files import yaml_document

_LMCACHE_FILE = "LMCACHE_CONFIG_FILE"


def written_flags(server: DeclaredProcess, overridden: Collection[str]) -> tuple[Flag, ...]:
    """Return a server's flags with those of its --config file. Their values may still be unknown."""
    if server.doubt:
        raise InputError(server.doubt)
    direct = split_flags(server.words[2:], _refuse_a_stray)
    configs = [_config(server, flag.values[0]) for flag in direct if flag.name == "--config"]
    for flag in direct:
        # Whatever follows a flag's first value could as well be more flags.
        for value in flag.values[1:] if is_ignored(flag.setting) or flag.setting in overridden else ():
            require_known(value, flag.name)
    return merged(*configs, [flag for flag in direct if flag.name != "--config"])


def known_flags(
    server: DeclaredProcess, written: Collection[Flag], overridden: Collection[str]
) -> tuple[Flag, ...]:
    flags = tuple(_known(written, overridden))
    template = last_of(flags, TEMPLATE_FLAG)
    return tuple(_template(server, flag) if flag == template else flag for flag in flags)


def _refuse_a_stray(word: str) -> None:
    require_known(word, "a part of the command line")


def _known(flags: Collection[Flag], overridden: Collection[str]) -> Iterator[Flag]:
    """A flag that a weightless server does not take loses its value, which may be a secret."""
    for flag in flags:
        require_known(flag.name, "the name of a flag")
        has_no_say = is_ignored(flag.setting) or flag.setting in overridden
        for value in flag.values if vocabulary.is_known(flag.name) and not has_no_say else ():
            option = "--model NAME" if flag.name == MODEL_FLAG else f"--vllm-arg={flag.name}=VALUE"
            require_known(value, flag.name, f"Give it with {option}.")
        if flag.name == "--served-model-name" and not unknown_in("".join(flag.values)):
            yield flag  # a log names its model by these
        elif is_ignored(flag.setting):
            hashed = short_hash(" ".join(flag.words))
            yield replace(flag, values=("",) if flag.values else (), hash_of_blanked=hashed)
        elif not (flag.setting in overridden and unknown_in("".join(flag.values))):
            yield replace(flag, values=tuple(require_known(value, flag.name) for value in flag.values))


def _config(server: DeclaredProcess, name: str) -> tuple[Flag, ...]:
    require_known(name.rpartition("/")[2], "--config")
    if (text := server.disk.text_of(name)) is None:
        raise InputError(f"its --config {Path(name).name} is not there. Put a copy beside this file.")
    place = server.disk.path_of(name) or server.disk.folder / Path(name).name
    return flags_in_config(_document(text, place.name), place)


def _document(text: str, label: str) -> object:
    """A script may have written the file, with values or whole lines that are not known."""
    for line in text.splitlines():
        require_known(line.partition(":")[0].partition("#")[0], f"a line of {label}")
    return yaml_document(text, label)


def _template(server: DeclaredProcess, flag: Flag) -> Flag:
    """One that the file itself holds is kept in our cache, since vLLM takes a path."""
    name = "".join(flag.values)
    if (text := name if "{%" in name else server.disk.texts.get(name)) is not None:
        require_known(text, "the chat template")
        path = cache_dir("templates", f"{hashlib.sha256(text.encode()).hexdigest()}.jinja")
        if not path.exists():
            write_text(path, text)
        return replace(flag, values=(str(path),))
    return replace(flag, values=(str(found.absolute()),)) if (found := server.disk.path_of(name)) else flag


def _lmcache_settings(server: DeclaredProcess, flags: Collection[Flag]) -> dict[str, str]:
    """Its config file, as the variables that say the same. Those that are set win, as in LMCache."""
    name = server.env.get(_LMCACHE_FILE)
    if not name or not any("LMCache" in word for flag in flags for word in flag.values):
        return {}
    label = Path(require_known(name, _LMCACHE_FILE, f"Give it with --set {_LMCACHE_FILE}=FILE.")).name
    if (text := server.disk.text_of(name)) is None:
        raise InputError(f"its {_LMCACHE_FILE} {label} is not there. Put a copy beside this file.")
    if not isinstance(settings := _document(text, label) or {}, dict):
        raise InputError(f"{label}: LMCache's config is a mapping of names to values")
    return lmcache_variables(settings)


def environment(server: DeclaredProcess, flags: Collection[Flag], overridden: Collection[str]) -> Variables:
    return as_variables(
        {
            name: off_or_on(value)
            if why_left_out(name)
            else require_known(value, name, f"Give it with --set {name}=VALUE.")
            for name, value in (_lmcache_settings(server, flags) | dict(server.env)).items()
            if is_engines(name) and name not in (*overridden, _LMCACHE_FILE)
        }
    )
