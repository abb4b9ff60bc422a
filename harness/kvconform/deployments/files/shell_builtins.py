"""The parts of a shell script that change its variables, its arguments and its options."""

import re
from collections.abc import Sequence

from tree_sitter import Node

from kvconform.deployments.files.shell_state import (
    ARGUMENTS,
    FOLDER,
    SHIFTED,
    ShellState,
    Truth,
    UnknownStatus,
    Values,
    line_of,
    source,
)
from kvconform.deployments.files.shell_words import fields, forget_what_arithmetic_assigns, whole
from kvconform.deployments.files.unknowns import COMPUTED, is_wide, unknown, unknown_in, widened

_NAME = re.compile(r"[A-Za-z_]\w*")
_OPTIONS = {"a": "allexport", "e": "errexit", "k": "keyword", "n": "noexec", "f": "noglob"}
_UNFOLLOWED_OPTIONS = {"keyword", "noexec", "posix", "expand_aliases", "lastpipe", "nocasematch"}
_SUCCEED = ("true", ":", "echo", "printf", "sleep", "trap")


def assigned(node: Node, scope: ShellState) -> tuple[str, Values]:
    """Return the variable of an assignment, and all its items afterwards."""
    target, value, line = node.children[0], node.child_by_field_name("value"), line_of(node)
    name, is_appended = source(target).partition("[")[0], source(node.children[1]) == "+="
    before = scope.values(name, may_be_unset=True) if is_appended else scope.variables.get(name, ())
    forgotten = (widened(scope.outside.value(name, line)),)
    if target.type == "subscript":
        whole(value, scope)  # it may assign to other variables
        return name, forgotten
    if value and value.type == "array":
        items = [one for one in value.named_children if one.type != "comment"]
        if any(source(one).startswith("[") for one in items):
            return name, forgotten
        return name, (
            *(before if is_appended else ()),
            *(word for one in items for word in fields(one, scope)),
        )
    text = whole(value, scope)
    if unknown_in(text) == COMPUTED:
        return name, (scope.outside.value(name, line), *before[1:])
    # Only the first item of an array changes, and one that is unknown may have more.
    rest = before if before and is_wide(before[0]) and name in scope.arrays else before[1:]
    return name, ("".join(before[:1]) + text if is_appended else text, *rest)


def assign(node: Node, scope: ShellState) -> Truth:
    name, values = assigned(node, scope)
    scope.assign(name, values, line_of(node))
    _note_an_array(node, name, scope)
    return UnknownStatus() if re.search(r"\$\((?!\()|`", source(node)) else True


def _note_an_array(node: Node, name: str, scope: ShellState) -> None:
    if any(child.type in ("array", "subscript") for child in node.children):
        scope.arrays.add(name)


def declare(node: Node, scope: ShellState) -> Truth:
    """Follow `export`, `local`, `declare` or `readonly`. Like any command, it first expands all its words."""
    keyword, line = source(node.children[0]), line_of(node)
    options, declared = "", dict[str, Values | None]()
    for part in node.named_children:
        if part.type == "variable_assignment":
            name, declared[name] = assigned(part, scope)
            _note_an_array(part, name, scope)
            continue
        for word in fields(part, scope):
            name, equals, value = word.partition("=")
            if re.fullmatch(r"[-+][A-Za-z]*|--", word):
                options += word
            elif _NAME.fullmatch(name) and not is_wide(value):
                declared[name] = (value,) if equals else None
            else:
                scope.distrust(line, f"gives `{keyword}` names that are not known")
    if set(options) & set("fFp"):
        return True
    if "+" in options or "n" in options or (keyword == "local" and scope.hidden is None):
        scope.distrust(line, f"uses `{keyword}` in a way that kvconform does not follow")
    is_local = keyword in ("local", "declare", "typeset") and "g" not in options and scope.hidden is not None
    for name, values in declared.items():
        if "g" in options and name in (scope.hidden or ()):
            scope.distrust(line, f"sets the global {name} behind a local one")
        if is_local and name not in (scope.hidden or ()):
            scope.hide(name)
            values = values and values[:1] if name not in scope.arrays else values
            scope.variables[name] = ()
        if set(options) & set("Ailu"):
            scope.untracked.add(name)
        if values is not None:
            scope.assign(name, values, line)
        if keyword == "export" or "x" in options:
            scope.exported.add(name)
        if (keyword == "readonly" or "r" in options) and not is_local:
            scope.readonly.add(name)
    return True


def unset(words: Sequence[str], scope: ShellState, line: int) -> Truth:
    for word in words:
        name = word.partition("[")[0]
        if word.startswith("-"):
            continue
        if not _NAME.fullmatch(name) or name in scope.readonly:
            scope.distrust(line, "gives `unset` a name that is not known, or is readonly")
        elif "-f" in words:
            scope.functions.pop(name, None)
        elif name != word or name in scope.outer_locals:
            scope.forget(name, line)
        else:
            scope.variables[name] = ()
            scope.exported.discard(name)
    return True


def builtin(words: Sequence[str], scope: ShellState, line: int) -> Truth | None:
    """Follow a command that the shell runs itself. Return None for any other command."""
    match words:
        case ["set", *rest]:
            _set(rest, scope, line)
        case ["shift", *rest]:
            return _shift(rest[0] if rest else "1", scope, line)
        case ["cd" | "pushd" | "popd", *rest]:
            here = "".join(scope.variables.get(FOLDER, ()))
            is_plain = words[0] == "cd" and len(rest) == 1 and not rest[0].startswith(("-", "~"))
            scope.variables[FOLDER] = (f"{here}{rest[0]}/" if is_plain else unknown(COMPUTED, line),)
            return UnknownStatus()
        case ["getopts", _, name] if not scope.arguments():
            scope.assign(name, ["?"], line)
            return False
        case ["read" | "mapfile" | "readarray" | "getopts", *rest] | ["printf" | "wait", "-v" | "-p", *rest]:
            if any(map(is_wide, rest)):
                scope.distrust(line, f"gives `{words[0]}` names that are not known")
            for name in (*filter(_NAME.fullmatch, rest), "REPLY", "OPTARG", "OPTIND", "MAPFILE"):
                scope.forget(name, line)
                if "allexport" in scope.options:
                    scope.exported.add(name)
            return UnknownStatus()
        case ["let", *rest]:
            forget_what_arithmetic_assigns(" ".join(rest), scope, line)
            return UnknownStatus()
        case ["trap", action, *events] if {"DEBUG", "RETURN"} & set(events) or (
            "ERR" in events and "=" in action
        ):
            scope.distrust(line, "sets a trap that runs between its commands")
        case ["shopt", *rest] if _UNFOLLOWED_OPTIONS.intersection(rest):
            scope.distrust(line, "sets a shell option that kvconform does not follow")
        case ["builtin" | "enable" | "coproc" | "export" | "local" | "declare" | "readonly" | "unset", *_] | [
            "command",
            "export" | "source" | "." | "eval" | "set" | "shift" | "unset",
            *_,
        ]:
            scope.distrust(line, f"uses `{words[0]}` in a way that kvconform does not follow")
        case [name, *_] if name in (*_SUCCEED, "false"):
            return name != "false"
        case _:
            return None
    return True


def _set(words: list[str], scope: ShellState, line: int) -> None:
    while words and re.fullmatch(r"[-+][A-Za-z]+", words[0]):
        sign, letters = words[0][0], words.pop(0)[1:]
        names = {
            words.pop(0) if letter == "o" and words else _OPTIONS.get(letter, letter) for letter in letters
        }
        scope.options = scope.options | names if sign == "-" else scope.options - names
    if _UNFOLLOWED_OPTIONS & scope.options or (words and unknown_in(words[0])) or words[:1] == ["-"]:
        scope.distrust(line, "uses `set` in a way that kvconform does not follow")
    if words:
        scope.variables[ARGUMENTS] = tuple(words[1:] if words[0] == "--" else words)


def _shift(count: str, scope: ShellState, line: int) -> Truth:
    arguments = scope.arguments()
    if not count.isdecimal() or any(map(is_wide, arguments[: int(count)])):
        scope.variables[ARGUMENTS] = (widened(unknown(COMPUTED, line)),)
        return UnknownStatus()
    if int(count) > len(arguments):
        return False
    if ARGUMENTS in scope.variables:
        scope.variables[ARGUMENTS] = arguments[int(count) :]
    else:
        scope.variables[SHIFTED] = (str(int(scope.variables.get(SHIFTED, ("0",))[0]) + int(count)),)
    return True
