"""The shell's assignments and builtins that change a script's variables, arguments and options."""

import re
from collections.abc import Sequence

from tree_sitter import Node

from kvconform.deployments.files.shell_state import (
    ARGUMENTS,
    FOLDER,
    SHIFTED,
    ExitStatus,
    ShellState,
    UnknownStatus,
    Values,
    line_number,
    node_text,
)
from kvconform.deployments.files.shell_words import (
    expand_to_string,
    expand_to_words,
    forget_what_arithmetic_assigns,
)
from kvconform.deployments.files.unknowns import COMPUTED, first_unknown, is_wide, unknown, widen

_NAME = re.compile(r"[A-Za-z_]\w*")
_OPTIONS = {"a": "allexport", "e": "errexit", "k": "keyword", "n": "noexec", "f": "noglob"}
_UNFOLLOWED_OPTIONS = {"keyword", "noexec", "posix", "expand_aliases", "lastpipe", "nocasematch"}
_SUCCEEDING_COMMANDS = ("true", ":", "echo", "printf", "sleep", "trap")


def evaluate_assignment(node: Node, state: ShellState) -> tuple[str, Values]:
    """Return the name of an assignment's variable, and all the items that it has after the assignment."""
    target = node.children[0]
    value = node.child_by_field_name("value")
    line = line_number(node)
    name = node_text(target).partition("[")[0]
    is_appended = node_text(node.children[1]) == "+="
    before = state.values(name, may_be_unset=True) if is_appended else state.variables.get(name, ())
    unknown_values = (widen(state.external.value(name, line)),)
    if target.type == "subscript":
        expand_to_string(value, state)  # Expanding the value may assign to other variables.
        return name, unknown_values
    if value and value.type == "array":
        items = [item for item in value.named_children if item.type != "comment"]
        if any(node_text(item).startswith("[") for item in items):
            return name, unknown_values
        return name, (
            *(before if is_appended else ()),
            *(word for item in items for word in expand_to_words(item, state)),
        )
    text = expand_to_string(value, state)
    if first_unknown(text) == COMPUTED:
        return name, (state.external.value(name, line), *before[1:])
    # Only the first item of an array is assigned. An unknown first item may stand for several, so it is kept.
    rest = before if before and is_wide(before[0]) and name in state.arrays else before[1:]
    return name, ("".join(before[:1]) + text if is_appended else text, *rest)


def assign(node: Node, state: ShellState) -> ExitStatus:
    """Apply an assignment, and return its exit status, which is unknown if it runs a command."""
    name, values = evaluate_assignment(node, state)
    state.assign(name, values, line_number(node))
    _record_if_array(node, name, state)
    return UnknownStatus() if re.search(r"\$\((?!\()|`", node_text(node)) else True


def _record_if_array(node: Node, name: str, state: ShellState) -> None:
    if any(child.type in ("array", "subscript") for child in node.children):
        state.arrays.add(name)


def declare(node: Node, state: ShellState) -> ExitStatus:
    """Follow `export`, `local`, `declare` or `readonly`. Like any command, each first expands its words."""
    keyword = node_text(node.children[0])
    line = line_number(node)
    options = ""
    declared: dict[str, Values | None] = {}
    for part in node.named_children:
        if part.type == "variable_assignment":
            name, items = evaluate_assignment(part, state)
            declared[name] = items
            _record_if_array(part, name, state)
            continue
        for word in expand_to_words(part, state):
            name, equals, value = word.partition("=")
            if re.fullmatch(r"[-+][A-Za-z]*|--", word):
                options += word
            elif _NAME.fullmatch(name) and not is_wide(value):
                declared[name] = (value,) if equals else None
            else:
                state.mark_unreliable(
                    line, f"gives `{keyword}` variable names that are only known at run time"
                )
    if set(options) & set("fFp"):
        return True
    if "+" in options or "n" in options or (keyword == "local" and state.shadowed is None):
        state.mark_unreliable(line, f"uses `{keyword}` in a way that kvconform does not follow")
    is_local = (
        keyword in ("local", "declare", "typeset") and "g" not in options and state.shadowed is not None
    )
    for name, values in declared.items():
        if "g" in options and name in (state.shadowed or ()):
            state.mark_unreliable(line, f"sets the global variable {name} while a local one shadows it")
        if is_local and name not in (state.shadowed or ()):
            state.make_local(name)
            if values and name not in state.arrays:
                values = values[:1]
            state.variables[name] = ()
        if set(options) & set("Ailu"):
            state.untracked.add(name)
        if values is not None:
            state.assign(name, values, line)
        if keyword == "export" or "x" in options:
            state.exported.add(name)
        if (keyword == "readonly" or "r" in options) and not is_local:
            state.readonly.add(name)
    return True


def unset(words: Sequence[str], state: ShellState, line: int) -> ExitStatus:
    for word in words:
        name = word.partition("[")[0]
        if word.startswith("-"):
            continue
        if not _NAME.fullmatch(name) or name in state.readonly:
            state.mark_unreliable(line, "gives `unset` a name that is readonly or only known at run time")
        elif "-f" in words:
            state.functions.pop(name, None)
        elif name != word or name in state.outer_locals:
            state.forget(name, line)
        else:
            state.variables[name] = ()
            state.exported.discard(name)
    return True


def run_builtin(words: Sequence[str], state: ShellState, line: int) -> ExitStatus | None:
    """Follow a shell builtin and return its exit status, or return None for any other command."""
    match words:
        case ["set", *rest]:
            _set(rest, state, line)
        case ["shift", *rest]:
            return _shift(rest[0] if rest else "1", state, line)
        case ["cd" | "pushd" | "popd", *rest]:
            here = "".join(state.variables.get(FOLDER, ()))
            is_plain = words[0] == "cd" and len(rest) == 1 and not rest[0].startswith(("-", "~"))
            state.variables[FOLDER] = (f"{here}{rest[0]}/" if is_plain else unknown(COMPUTED, line),)
            return UnknownStatus()
        case ["getopts", _, name] if not state.arguments():
            state.assign(name, ["?"], line)
            return False
        case ["read" | "mapfile" | "readarray" | "getopts", *rest] | ["printf" | "wait", "-v" | "-p", *rest]:
            if any(map(is_wide, rest)):
                state.mark_unreliable(
                    line, f"gives `{words[0]}` variable names that are only known at run time"
                )
            for name in (*filter(_NAME.fullmatch, rest), "REPLY", "OPTARG", "OPTIND", "MAPFILE"):
                state.forget(name, line)
                if "allexport" in state.options:
                    state.exported.add(name)
            return UnknownStatus()
        case ["let", *rest]:
            forget_what_arithmetic_assigns(" ".join(rest), state, line)
            return UnknownStatus()
        case ["trap", action, *events] if {"DEBUG", "RETURN"} & set(events) or (
            "ERR" in events and "=" in action
        ):
            state.mark_unreliable(line, "sets a trap that runs between its commands")
        case ["shopt", *rest] if _UNFOLLOWED_OPTIONS.intersection(rest):
            state.mark_unreliable(line, "sets a shell option that kvconform does not follow")
        case ["builtin" | "enable" | "coproc" | "export" | "local" | "declare" | "readonly" | "unset", *_] | [
            "command",
            "export" | "source" | "." | "eval" | "set" | "shift" | "unset",
            *_,
        ]:
            state.mark_unreliable(line, f"uses `{words[0]}` in a way that kvconform does not follow")
        case [name, *_] if name in (*_SUCCEEDING_COMMANDS, "false"):
            return name != "false"
        case _:
            return None
    return True


def _set(words: list[str], state: ShellState, line: int) -> None:
    """Follow the `set` builtin, which changes the shell's options and the positional arguments."""
    while words and re.fullmatch(r"[-+][A-Za-z]+", words[0]):
        word = words.pop(0)
        sign = word[0]
        letters = word[1:]
        names = {
            words.pop(0) if letter == "o" and words else _OPTIONS.get(letter, letter) for letter in letters
        }
        state.options = state.options | names if sign == "-" else state.options - names
    if _UNFOLLOWED_OPTIONS & state.options or (words and first_unknown(words[0])) or words[:1] == ["-"]:
        state.mark_unreliable(line, "uses `set` in a way that kvconform does not follow")
    if words:
        state.variables[ARGUMENTS] = tuple(words[1:] if words[0] == "--" else words)


def _shift(count: str, state: ShellState, line: int) -> ExitStatus:
    arguments = state.arguments()
    if not count.isdecimal() or any(map(is_wide, arguments[: int(count)])):
        state.variables[ARGUMENTS] = (widen(unknown(COMPUTED, line)),)
        return UnknownStatus()
    if int(count) > len(arguments):
        return False
    if ARGUMENTS in state.variables:
        state.variables[ARGUMENTS] = arguments[int(count) :]
    else:
        state.variables[SHIFTED] = (str(int(state.variables.get(SHIFTED, ("0",))[0]) + int(count)),)
    return True
