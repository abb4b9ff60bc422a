"""The flags of `vllm serve`, from a command line or a config file, in one spelling."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import parse_json
from kvconform.support.files import user_path
from kvconform.support.yaml_files import read_yaml

_SHORT_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-n": "--nnodes",
    "-q": "--quantization",
}
TEMPLATE_FLAG = "--chat-template"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_LEFT_TO_VLLM = ("auto", "-1", "None")
_FLAG = re.compile(r"--?[A-Za-z]")  # unlike a value such as -1
# vLLM reads its config as YAML 1.1, in which these are booleans.
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Flag:
    name: str
    """With its leading dashes."""
    values: tuple[str, ...] = ()
    is_false: bool = False
    """A config file's `false`. Whether the flag has a --no- form is known only to the release."""

    @property
    def setting(self) -> str:
        """The same for --x, --no-x and --x.key."""
        return self.name.partition(".")[0].replace("--no-", "--", 1)

    @property
    def is_on(self) -> bool:
        return not (self.is_false or self.name.startswith("--no-"))

    @property
    def words(self) -> list[str]:
        if self.is_false:
            return [self.name.replace("--", "--no-", 1)]
        if len(self.values) == 1 and self.name.startswith("--"):
            return [f"{self.name}={self.values[0]}"]
        return [self.name, *self.values]


def _spelled(name: str) -> str:
    head, dot, key = name.partition(".")
    return _SHORT_NAMES.get(head, head.replace("_", "-")) + dot + key


def _words(arguments: str | Sequence[object]) -> list[str]:
    """People paste whole command lines, or write a flag and its value as one item."""
    try:
        if isinstance(arguments, str):
            return [word for word in shlex.split(arguments.replace("\\\n", " ")) if word.strip()]
        texts = [_text(item) for item in arguments]
        return [
            word
            for text in texts
            for word in (shlex.split(text) if re.match(r"-[\w.-]+\s", text) else [text])
        ]
    except ValueError as error:
        raise InputError(f"cannot be read as a command line: {error}") from None


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def parse_flags(arguments: str | Sequence[object], find: Callable[[str], Path] | None) -> tuple[Flag, ...]:
    """As in vLLM, the command line wins over its --config file.

    `find` turns that file's name into a path. Without it, the file is left out.
    """
    words = _words(arguments)
    if any("\0" in word for word in words):
        raise InputError("a flag cannot hold a NUL character")
    words = words[2:] if words[:2] == ["vllm", "serve"] else words
    if words and not _FLAG.match(words[0]):
        words = ["--model", *words]
    found: list[tuple[str, list[str]]] = []
    for word in words:
        if _FLAG.match(word):
            name, equals, value = word.partition("=")
            found.append((_spelled(name), [value] if equals else []))
        else:
            found[-1][1].append(word)
    flags = [Flag(name, tuple(values)) for name, values in found]
    for flag in flags:
        if flag.name in ("--model", "--config") and len(flag.values) != 1:
            raise InputError(f"expected one {flag.name[2:]}, not {list(flag.values)}. Flags begin with --.")
    from_files = [read_config(find(flag.values[0])) for flag in flags if find and flag.name == "--config"]
    return merged(*from_files, [flag for flag in flags if flag.name != "--config"])


def read_config(path: Path) -> tuple[Flag, ...]:
    """A file for `vllm serve --config`."""
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: a config file of vllm serve maps flags to values, as in 'block-size: 32'")
    flags = []
    for key, value in document.items():
        if not re.fullmatch(r"-*[A-Za-z][\w.+-]*", key) or key.lstrip("-") == "config":
            raise InputError(f"{path}: {key!r} is not a flag that a config file can hold")
        name = _spelled(f"--{key.lstrip('-')}")
        value = _YAML_BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
        if isinstance(value, bool):
            flags.append(Flag(name, is_false=not value))
        elif value not in (None, []):
            flags.append(Flag(name, tuple(map(_text, value if isinstance(value, list) else [value]))))
    if any("\0" in value for flag in flags for value in flag.values):
        raise InputError(f"{path}: a flag cannot hold a NUL character")
    return _with_files_beside(flags, path.parent)


def _with_files_beside(flags: Iterable[Flag], folder: Path) -> tuple[Flag, ...]:
    """A template or a draft model that lies beside the config is that one, wherever we are run from."""

    def located(flag: Flag) -> Flag:
        is_template = flag.name == TEMPLATE_FLAG and len(flag.values) == 1
        if is_template and os.path.isfile(path := folder / flag.values[0]):  # noqa: PTH113
            return Flag(flag.name, (str(path.absolute()),))
        return flag

    return with_draft_model(map(located, flags), lambda name: local_folder(folder, name))


def merged(*sources: Iterable[Flag]) -> tuple[Flag, ...]:
    """A later source's flag takes the place of an earlier one's."""
    flags: list[Flag] = []
    for source in map(list, sources):
        replaced = {flag.setting for flag in source if "." not in flag.name}
        flags = [flag for flag in flags if flag.setting not in replaced] + source
    return tuple(flags)


def last_of(flags: Iterable[Flag], setting: str) -> Flag | None:
    return next((flag for flag in reversed(list(flags)) if flag.setting == setting), None)


def text_of(flags: Iterable[Flag], setting: str, default: str) -> str:
    flag = last_of(flags, setting)
    return " ".join(flag.values) if flag else default


def with_draft_model(flags: Iterable[Flag], locate: Callable[[str], str]) -> tuple[Flag, ...]:
    """The same flags, with the draft model of --speculative-config passed through `locate`."""

    def located(flag: Flag) -> Flag:
        if flag.name == "--speculative-config.model":
            return Flag(flag.name, tuple(map(locate, flag.values)))
        if flag.name != "--speculative-config" or flag.is_false:
            return flag
        config = parse_json(" ".join(flag.values), flag.name)
        if isinstance(config, dict) and isinstance(config.get("model"), str):
            return Flag(flag.name, (json.dumps(config | {"model": locate(config["model"])}),))
        return flag

    return tuple(map(located, flags))


def local_folder(start: Path, name: str) -> str:
    """Absolute, if it names a folder. Anything else may be a hub name."""
    path = start / user_path(name)
    return str(path.absolute()) if os.path.isdir(path) else name  # noqa: PTH112


def size_in(flag: Flag, most: int = limits.PROMPT_TOKENS) -> int | None:
    """vLLM takes 32k for 32,000 and 32K for 32,768."""
    text = " ".join(flag.values)
    if text in _LEFT_TO_VLLM:
        return None
    found = re.fullmatch(r"(\d{1,18}(?:\.\d{1,6})?)([kmgKMG]?)", text)
    size = Decimal(found[1]) * _MULTIPLES[found[2]] if found else 0
    if not 1 <= size <= most or size % 1:
        raise InputError(f"{flag.name} takes a whole number from 1 to {most:,}, not {text!r}")
    return int(size)
