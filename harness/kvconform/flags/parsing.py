"""Parsing of `vllm serve` flags from a command line or a config file, with their names normalised."""

import functools
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from kvconform.errors import InputError
from kvconform.flags import vocabulary
from kvconform.support import limits
from kvconform.support.documents import Document, parse_json
from kvconform.support.files import user_path
from kvconform.support.yaml_files import read_yaml

TEMPLATE_FLAG = "--chat-template"
MODEL_FLAG = "--model"
SPECULATION_FLAG = "--speculative-config"
EVENTS_FLAG = "--kv-events-config"
_LEVEL_FLAG = "--optimization-level"
_SUFFIX_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_AUTOMATIC_SIZES = ("auto", "-1", "None")
_FLAG = re.compile(r"--?[A-Za-z]")  # A value such as -1 is not a flag.
_ODD_SPACE = r"[^\S\x00-\x7f]"
# Text from a web page can have such a space between words. Inside JSON or a template, it is part of a value.
_ODD_SEPARATOR = re.compile(rf"^-[\w.-]+{_ODD_SPACE}|{_ODD_SPACE}(--?[A-Za-z][\w.-]*(=|\s|$)|$)")
# vLLM reads its config as YAML 1.1, in which these are booleans.
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Flag:
    """A `Flag` is one `vllm serve` flag, under its full name, with its values."""

    name: str
    """The flag's full name, with its leading dashes."""
    values: tuple[str, ...] = ()
    is_false: bool = False
    """True if a config file sets the flag to `false`. Only the release knows if it has a --no- form."""
    spelling: str | None = field(default=None, compare=False)
    """The name as the user wrote it. vLLM gets this spelling, because a release may drop an alias."""
    original_hash: str | None = field(default=None, compare=False)
    """A short hash of the original flag, if its value was blanked because it may be a secret."""

    @property
    def setting(self) -> str:
        """The setting that the flag controls, which is --x for each of --x, --no-x and --x.key."""
        return self.name.partition(".")[0].replace("--no-", "--", 1)

    @property
    def is_on(self) -> bool:
        return not (self.is_false or self.name.startswith("--no-"))

    @property
    def words(self) -> list[str]:
        """The command-line arguments that stand for the flag."""
        if self.is_false:
            return [self.name.replace("--", "--no-", 1)]
        if len(self.values) == 1 and self.name.startswith("--"):
            return [f"{self.name}={self.values[0]}"]
        return [self.name, *self.values]


def with_original_spelling(flag: Flag) -> Flag:
    """Return the flag under the name that the user wrote, in place of its full name."""
    return replace(flag, name=flag.spelling or flag.name)


def _make_flag(written: str, values: Iterable[str] = (), is_false: bool = False) -> Flag:
    """Return a flag under its full name, given the name as the user wrote it."""
    head, dot, key = written.partition(".")
    head = head.replace("_", "-")
    name = vocabulary.full_name(head)
    if is_false and name.startswith("--no-"):  # An example is `disable-prefix-caching: false`.
        return Flag(name.replace("--no-", "--", 1))
    return Flag(name + dot + key, tuple(values), is_false, head + dot + key)


def find_abbreviations(flags: Iterable[Flag]) -> tuple[str, ...]:
    """Return the flag names that the user abbreviated, such as --kv-cache-memory."""
    spellings = (flag.spelling.partition(".")[0] for flag in flags if flag.spelling)
    return tuple(filter(vocabulary.is_shortened, spellings))


def _split_words(arguments: str | Sequence[object]) -> list[str]:
    """Split a command line, or a list of arguments, into words.

    Users paste whole command lines, or write a flag and its value as one list item, so both are accepted.
    """
    try:
        if isinstance(arguments, str):
            return [word for word in shlex.split(arguments.replace("\\\n", " ")) if word.strip()]
        texts = [_as_text(item) for item in arguments]
        return [
            word
            for text in texts
            for word in (shlex.split(text) if re.match(r"-[\w.-]+\s", text) else [text])
        ]
    except ValueError as error:
        raise InputError(
            f"the flags cannot be read as a command line: {error}. Check their quoting."
        ) from None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def parse_flags(arguments: str | Sequence[object], find: Callable[[str], Path] | None) -> tuple[Flag, ...]:
    """Parse `vllm serve` arguments into flags, including those of any --config file.

    As in vLLM, the command line overrides the config file. `find` turns that file's name into a path. If
    `find` is None, the file is ignored.
    """
    flags = split_flags(arguments)
    from_files = [read_config(find(flag.values[0])) for flag in flags if find and flag.name == "--config"]
    return merge_flags(*from_files, [flag for flag in flags if flag.name != "--config"])


def split_flags(
    arguments: str | Sequence[object], on_stray_word: Callable[[str], object] = str
) -> list[Flag]:
    """Split `vllm serve` arguments into flags, without reading a --config file.

    A word that belongs to no flag is the model, wherever it stands. Any further such word is an error.
    `on_stray_word` is called with each stray word first, so that it can raise a more specific error.
    """
    words = _split_words(arguments)
    if any("\0" in word for word in words):
        raise InputError("a flag cannot hold a NUL character. Remove it.")
    _reject_odd_separators(words)
    flags: list[Flag] = []
    models = []
    values_left = 0.0
    for word in words[2:] if words[:2] == ["vllm", "serve"] else words:
        if _FLAG.match(word):
            name, equals, value = re.sub(r"^-O=?(?=\d)", f"{_LEVEL_FLAG}=", word).partition("=")
            flags.append(_make_flag(_LEVEL_FLAG if name == "-O" else name, [value] if equals else []))
            limit = vocabulary.max_values(flags[-1].name)
            if equals:
                values_left = 0
            elif limit is None:
                values_left = math.inf
            else:
                values_left = limit
        elif values_left:
            flags[-1] = replace(flags[-1], values=(*flags[-1].values, word))
            values_left -= 1
        else:
            models.append(Flag(MODEL_FLAG, (word,)))
            if len(models) > 1 or (flags and word.lower() in ("true", "false")):
                _reject_stray_word(models[::-1], flags, on_stray_word)
    if models and last_flag(flags, MODEL_FLAG):
        _reject_stray_word(models, [], on_stray_word)
    for flag in flags:
        if flag.name in (MODEL_FLAG, "--config") and not flag.values:
            raise InputError(f"{flag.name} has no value. Give it one, or remove the flag.")
    return [*models, *flags]


def _reject_odd_separators(words: list[str]) -> None:
    """Raise InputError for a space that a shell does not split at, and that would hide a flag or a value."""
    place = "before the first flag"
    for word in words:
        if name := re.match(r"--?[A-Za-z][\w.-]*", word):
            place = f"after {name[0]}"
        outside_braces = word.partition("{")[0] + "{}" + word.rpartition("}")[2] if "}" in word else word
        if _ODD_SEPARATOR.search(outside_braces):
            raise InputError(
                f"there is a no-break space or another unusual space {place}, which does not separate words. "
                "Replace it with an ordinary space."
            )


def _reject_stray_word(
    strays: list[Flag], before: list[Flag], on_stray_word: Callable[[str], object]
) -> None:
    """Raise InputError for a word that belongs to no flag. The word is not quoted, since it may be secret."""
    for stray in strays:
        on_stray_word(stray.values[0])
    place = f"after {before[-1].name}" if before else "beside the model"
    raise InputError(
        f"there is an unexpected word {place}. Each flag must begin with --, and an on/off flag takes "
        "no value."
    )


def read_config(path: Path) -> tuple[Flag, ...]:
    """Read the flags of a YAML file for `vllm serve --config`."""
    return parse_serve_config(read_yaml(path), path)


def parse_serve_config(document: object, path: Path) -> tuple[Flag, ...]:
    """Return the flags of a parsed `vllm serve --config` file, which was read from `path`."""
    if not isinstance(document, dict):
        raise InputError(f"{path}: a vllm serve config must map flags to values, as in 'block-size: 32'")
    flags = []
    for key, value in document.items():
        if not re.fullmatch(r"-*[A-Za-z][\w.+-]*", key) or key.lstrip("-") == "config":
            raise InputError(f"{path}: {key!r} is not a flag that a config file can hold. Remove it.")
        name = f"--{key.lstrip('-')}"
        value = _YAML_BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
        if isinstance(value, bool):
            flags.append(_make_flag(name, is_false=not value))
        elif value not in (None, []):
            flags.append(_make_flag(name, map(_as_text, value if isinstance(value, list) else [value])))
    if any("\0" in value for flag in flags for value in flag.values):
        raise InputError(f"{path}: a flag cannot hold a NUL character. Remove it.")
    return _resolve_relative_paths(flags, path.parent)


def _resolve_relative_paths(flags: Iterable[Flag], folder: Path) -> tuple[Flag, ...]:
    """Make the paths of a chat template and a draft model absolute, if they exist relative to `folder`.

    A config file then means the same files, whichever directory kvconform runs in.
    """

    def resolve_template(flag: Flag) -> Flag:
        is_template = flag.name == TEMPLATE_FLAG and len(flag.values) == 1
        if is_template and os.path.isfile(path := folder / flag.values[0]):  # noqa: PTH113
            return Flag(flag.name, (str(path.absolute()),))
        return flag

    return resolve_draft_model(map(resolve_template, flags), lambda name: resolve_local_folder(folder, name))


def merge_flags(*sources: Iterable[Flag]) -> tuple[Flag, ...]:
    """Merge several lists of flags. A flag in a later list replaces the same setting in the earlier ones."""
    flags: list[Flag] = []
    for source in map(list, sources):
        replaced = {flag.setting for flag in source if "." not in flag.name}
        flags = [flag for flag in flags if flag.setting not in replaced] + source
    return tuple(flags)


def last_flag(flags: Iterable[Flag], setting: str) -> Flag | None:
    """Return the last flag for a setting, which is the one that takes effect, or None if there is none."""
    return next((flag for flag in reversed(list(flags)) if flag.setting == setting), None)


def flag_text(flags: Iterable[Flag], setting: str, default: str) -> str:
    """Return a setting's value as text, or `default` if no flag sets it."""
    flag = last_flag(flags, setting)
    return " ".join(flag.values) if flag else default


def flag_json(flags: Iterable[Flag], setting: str) -> Document:
    """Return the JSON object that the flags give for a setting, or an empty one if they give none.

    As in vLLM, keys that are given one by one, as --x.key, replace a whole object that is given as --x.
    """
    matching = [flag for flag in flags if flag.setting == setting and flag.values]
    config: Document = {}
    for flag in matching:
        if "." in flag.name:
            *parents, key = flag.name.split(".")[1:]
            parent = functools.reduce(lambda inner, name: inner.setdefault(name, {}), parents, config)
            parent[key] = _dotted_value(flag)
    if config or not matching:
        return config
    if not isinstance(document := parse_json(" ".join(matching[-1].values), setting), dict):
        raise InputError(f"the value of {setting} must be a JSON object")
    return document


def enables_kv_events(flags: Iterable[Flag]) -> bool:
    return bool(flag_json(flags, EVENTS_FLAG).get("enable_kv_cache_events"))


def _dotted_value(flag: Flag) -> Any:
    """Return the value of a --x.key flag, parsed as JSON or as a size such as 4G, or else as plain text."""
    with suppress(InputError):
        return parse_json(flag.values[0], flag.name)
    with suppress(InputError):
        return parse_size_flag(flag, 2**63) or flag.values[0]
    return flag.values[0]


def map_speculative_key(flags: Iterable[Flag], key: str, change: Callable[[Any], Any]) -> tuple[Flag, ...]:
    """Return the flags with `change` applied to one key of --speculative-config, wherever it is given."""

    def apply_change(flag: Flag) -> Flag:
        if flag.name == f"{SPECULATION_FLAG}.{key}":
            return replace(flag, values=tuple(_as_text(change(value)) for value in flag.values))
        if flag.name != SPECULATION_FLAG or flag.is_false:
            return flag
        config = parse_json(" ".join(flag.values), flag.name)
        if isinstance(config, dict) and config.get(key):
            return replace(flag, values=(json.dumps(config | {key: change(config[key])}),))
        return flag

    return tuple(map(apply_change, flags))


def resolve_draft_model(flags: Iterable[Flag], locate: Callable[[str], str]) -> tuple[Flag, ...]:
    """Return the flags with the draft model's name replaced by what `locate` returns for it."""
    return tuple(
        replace(flag, values=tuple(map(locate, flag.values))) if flag.name == "--spec-model" else flag
        for flag in map_speculative_key(flags, "model", lambda name: locate(str(name)))
    )


def resolve_local_folder(start: Path, name: str) -> str:
    """Return `name` as an absolute path if it is a folder relative to `start`.

    Any other name is returned unchanged, because it may be that of a model on the Hugging Face Hub.
    """
    path = start / user_path(name)
    return str(path.absolute()) if os.path.isdir(path) else name  # noqa: PTH112


def parse_size_flag(flag: Flag, maximum: int = limits.PROMPT_TOKENS) -> int | None:
    """Return a flag's value as a whole number, or None if the value leaves the choice to vLLM.

    As in vLLM, 32k means 32,000 and 32K means 32,768. Raises InputError unless it is from 1 to `maximum`.
    """
    text = " ".join(flag.values)
    if text in _AUTOMATIC_SIZES:
        return None
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,6})?)([kmgKMG]?)", text)
    size = Decimal(match[1]) * _SUFFIX_MULTIPLIERS[match[2]] if match else 0
    if not 1 <= size <= maximum or size % 1:
        raise InputError(
            f"{flag.name} takes a whole number from 1 to {maximum:,}, not {quote_if_numeric(text)}"
        )
    return int(size)


def quote_if_numeric(text: str) -> str:
    """Quote a value for an error if it looks like a mistyped number. Any other text may be a secret."""
    if re.fullmatch(r"[-+\d.,_ ]{0,20}([KMGT]i?B?|[kmgt]b?)?", text):
        return repr(text)
    return "the given text (which is not shown, in case it is a secret)"
