"""The conditions of a shell script, where its own variables settle them."""

import fnmatch
import glob
import operator
import re
from collections.abc import Callable, Iterator, Sequence

from tree_sitter import Node

from kvconform.deployments.files.shell_state import ShellState, Truth, UnknownStatus, source
from kvconform.deployments.files.shell_words import EXPANSIONS, fields, whole
from kvconform.deployments.files.unknowns import COMPUTED, is_wide, known_part, unknown_in

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_EQUALITIES = ("=", "==", "!=")
_PLAIN_VARIABLE = re.compile(r'"?\$\{?(\w+)\}?"?')
_PLAIN_PATTERN = re.compile(r"[\w*?./:=,@+% -]*(\[[\w-]+\][\w*?./:=,@+%-]*)*")


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, UnknownStatus) else not truth


def both(first: Truth, second: Truth) -> Truth:
    return False if False in (first, second) else second if first is True else first


def either(first: Truth, second: Truth) -> Truth:
    return negated(both(negated(first), negated(second)))


def matches(value: str, pattern_node: Node, scope: ShellState) -> Truth:
    """Return whether a value matches a pattern of `case` or of [[ ]]."""
    if (pattern := _pattern(pattern_node, scope)) is None:
        return UnknownStatus()
    name = unknown_in(value + pattern)
    return UnknownStatus(name) if name and pattern != "*" else fnmatch.fnmatchcase(value, pattern)


def _pattern(node: Node, scope: ShellState) -> str | None:
    """Return the pattern with its quoted parts escaped, or None if it has a form that is not followed."""
    if node.type == "concatenation":
        parts = [_pattern(child, scope) for child in node.children]
        return None if None in parts else "".join(map(str, parts))
    if node.type in ("string", "raw_string", "ansi_c_string"):
        return glob.escape(whole(node, scope))
    text = whole(node, scope) if node.type in EXPANSIONS else source(node)
    return text if unknown_in(text) or _PLAIN_PATTERN.fullmatch(text) else None


def truth_of(parts: Sequence[Node], scope: ShellState, is_double: bool) -> Truth:
    """Evaluate what stands between [ and ], or between [[ and ]]."""
    tokens = [token for part in parts for token in _tokens(part)]
    scope = _with_absences_provided_for(tokens, scope)
    if is_double:
        return _of_double_brackets(tokens, scope)
    words = [word for token in tokens for word in fields(token, scope)]
    if wide := next(filter(is_wide, words), None):
        return UnknownStatus(unknown_in(wide) or COMPUTED)
    return _of_words(words)


def _tokens(node: Node) -> Iterator[Node]:
    """The parser's grouping is not the shell's, so it is undone."""
    if node.type in ("unary_expression", "binary_expression"):
        for child in node.children:
            yield from _tokens(child)
    else:
        yield node


def _with_absences_provided_for(tokens: list[Node], scope: ShellState) -> ShellState:
    """A script that asks whether a variable is empty is taken to run without it, unless the user gives it."""
    texts, scope = ["&&", *map(source, tokens), "&&"], scope.copy()
    joiners = ("&&", "||", "-a", "-o")
    for before, text, after in zip(texts, texts[1:], texts[2:], strict=False):
        is_asked = before in ("-n", "-z") or (before in (*joiners, "!") and after in joiners)
        if is_asked and (variable := _PLAIN_VARIABLE.fullmatch(text)):
            name = variable[1]
            if name.isdecimal():
                scope.variables["@"] = scope.arguments()
            else:
                scope.variables[name] = scope.values(name, may_be_unset=True)
    return scope


def _of_double_brackets(tokens: list[Node], scope: ShellState) -> Truth:
    texts = list(map(source, tokens))
    for joiner, join in (("||", either), ("&&", both)):
        if joiner in texts[1:]:
            place = texts.index(joiner, 1)
            return join(
                _of_double_brackets(tokens[:place], scope), _of_double_brackets(tokens[place + 1 :], scope)
            )
    match texts:
        case ["!", _, *_]:
            return negated(_of_double_brackets(tokens[1:], scope))
        case [_] if tokens[0].type == "parenthesized_expression":
            return truth_of(tokens[0].named_children, scope, is_double=True)
        case [_] | ["-n", _]:
            return _is_filled(whole(tokens[-1], scope))
        case ["-z", _]:
            return negated(_is_filled(whole(tokens[-1], scope)))
        case [_, how, _] if how in _EQUALITIES:
            truth = matches(whole(tokens[0], scope), tokens[2], scope)
            return negated(truth) if how == "!=" else truth
        case [_, how, _]:
            return _compared(whole(tokens[0], scope), how, whole(tokens[2], scope))
    return UnknownStatus()


def _of_words(words: list[str]) -> Truth:
    """`test` decides by the number of its words first. An error counts as false."""
    match words:
        case []:
            return False
        case [word] | ["-n", word]:
            return _is_filled(word)
        case ["-z" | "!", word]:
            return negated(_is_filled(word))
        case [how, _] | [_, how] if how in (*_EQUALITIES, *_COMPARISONS):
            return False
        case [left, how, right] if how in (*_EQUALITIES, *_COMPARISONS):
            return _compared(left, how, right)
        case ["!", "-n" | "-z", _] | ["!", _, "=" | "==" | "!=", _]:
            return negated(_of_words(words[1:]))
    for joiner, join in (("-o", either), ("-a", both)):
        if joiner in words[2:]:
            place = words.index(joiner, 2)
            sides = words[:place], words[place + 1 :]
            # With a word missing, as from an empty variable, the whole would be an error.
            if all(len(side) > 2 or side[:1] in (["-n"], ["-z"]) for side in sides) and len(sides[1]) > 1:
                truths = [_of_words(side) for side in sides]
                return next((one for one in truths if isinstance(one, UnknownStatus)), None) or join(*truths)
    return UnknownStatus(unknown_in("".join(words)) or COMPUTED)


def _is_filled(value: str) -> Truth:
    return UnknownStatus(name) if (name := unknown_in(value)) and not known_part(value) else bool(value)


def _compared(left: str, how: str, right: str) -> Truth:
    if name := unknown_in(left + right):
        return UnknownStatus(name)
    if how in _EQUALITIES:
        return (left == right) != (how == "!=")
    if how in _COMPARISONS and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", side) for side in (left, right)):
        return _COMPARISONS[how](int(left), int(right))
    return UnknownStatus()
