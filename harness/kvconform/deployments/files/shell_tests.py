"""Evaluation of a shell script's `test`, [ ] and [[ ]] conditions, as far as its variables decide them."""

import fnmatch
import glob
import operator
import re
from collections.abc import Callable, Iterator, Sequence

from tree_sitter import Node

from kvconform.deployments.files.shell_state import ExitStatus, ShellState, UnknownStatus, node_text
from kvconform.deployments.files.shell_words import EXPANSIONS, expand_to_string, expand_to_words
from kvconform.deployments.files.unknowns import COMPUTED, first_unknown, is_wide, known_part

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_EQUALITIES = ("=", "==", "!=")
_PLAIN_VARIABLE = re.compile(r'"?\$\{?(\w+)\}?"?')
_PLAIN_PATTERN = re.compile(r"[\w*?./:=,@+% -]*(\[[\w-]+\][\w*?./:=,@+%-]*)*")


def negate(status: ExitStatus) -> ExitStatus:
    return status if isinstance(status, UnknownStatus) else not status


def both(first: ExitStatus, second: ExitStatus) -> ExitStatus:
    """Return the logical AND of two exit statuses, either of which may be unknown."""
    if False in (first, second):
        return False
    return second if first is True else first


def either(first: ExitStatus, second: ExitStatus) -> ExitStatus:
    """Return the logical OR of two exit statuses, either of which may be unknown."""
    return negate(both(negate(first), negate(second)))


def matches(value: str, pattern_node: Node, state: ShellState) -> ExitStatus:
    """Return whether a value matches a pattern of `case` or of [[ ]]."""
    if (pattern := _pattern(pattern_node, state)) is None:
        return UnknownStatus()
    name = first_unknown(value + pattern)
    return UnknownStatus(name) if name and pattern != "*" else fnmatch.fnmatchcase(value, pattern)


def _pattern(node: Node, state: ShellState) -> str | None:
    """Return the pattern with its quoted parts escaped, or None if it has a form that is not followed."""
    if node.type == "concatenation":
        parts = [_pattern(child, state) for child in node.children]
        return None if None in parts else "".join(map(str, parts))
    if node.type in ("string", "raw_string", "ansi_c_string"):
        return glob.escape(expand_to_string(node, state))
    text = expand_to_string(node, state) if node.type in EXPANSIONS else node_text(node)
    return text if first_unknown(text) or _PLAIN_PATTERN.fullmatch(text) else None


def evaluate_test(parts: Sequence[Node], state: ShellState, is_double: bool) -> ExitStatus:
    """Return the exit status of the condition between [ and ], or between [[ and ]] if `is_double`."""
    tokens = [token for part in parts for token in _tokens(part)]
    state = _assume_tested_variables_unset(tokens, state)
    if is_double:
        return _evaluate_double_brackets(tokens, state)
    words = [word for token in tokens for word in expand_to_words(token, state)]
    if wide := next(filter(is_wide, words), None):
        return UnknownStatus(first_unknown(wide) or COMPUTED)
    return _evaluate_test_words(words)


def _tokens(node: Node) -> Iterator[Node]:
    """Yield the tokens of a condition without the parser's grouping, which differs from the shell's."""
    if node.type in ("unary_expression", "binary_expression"):
        for child in node.children:
            yield from _tokens(child)
    else:
        yield node


def _assume_tested_variables_unset(tokens: list[Node], state: ShellState) -> ShellState:
    """Return a copy of the state in which each variable that is tested for being empty is resolved.

    A script that makes such a test is assumed to run without the variable, unless the user gives it.
    """
    texts = ["&&", *map(node_text, tokens), "&&"]
    state = state.copy()
    joiners = ("&&", "||", "-a", "-o")
    for before, text, after in zip(texts, texts[1:], texts[2:], strict=False):
        is_emptiness_test = before in ("-n", "-z") or (before in (*joiners, "!") and after in joiners)
        if is_emptiness_test and (variable := _PLAIN_VARIABLE.fullmatch(text)):
            name = variable[1]
            if name.isdecimal():
                state.variables["@"] = state.arguments()
            else:
                state.variables[name] = state.values(name, may_be_unset=True)
    return state


def _evaluate_double_brackets(tokens: list[Node], state: ShellState) -> ExitStatus:
    texts = list(map(node_text, tokens))
    for joiner, join in (("||", either), ("&&", both)):
        if joiner in texts[1:]:
            index = texts.index(joiner, 1)
            return join(
                _evaluate_double_brackets(tokens[:index], state),
                _evaluate_double_brackets(tokens[index + 1 :], state),
            )
    match texts:
        case ["!", _, *_]:
            return negate(_evaluate_double_brackets(tokens[1:], state))
        case [_] if tokens[0].type == "parenthesized_expression":
            return evaluate_test(tokens[0].named_children, state, is_double=True)
        case [_] | ["-n", _]:
            return _is_non_empty(expand_to_string(tokens[-1], state))
        case ["-z", _]:
            return negate(_is_non_empty(expand_to_string(tokens[-1], state)))
        case [_, comparison, _] if comparison in _EQUALITIES:
            status = matches(expand_to_string(tokens[0], state), tokens[2], state)
            return negate(status) if comparison == "!=" else status
        case [_, comparison, _]:
            return _compare(
                expand_to_string(tokens[0], state), comparison, expand_to_string(tokens[2], state)
            )
    return UnknownStatus()


def _evaluate_test_words(words: list[str]) -> ExitStatus:
    """Return the exit status of `test` with these arguments. An error counts as false.

    Like `test` itself, this goes by the number of arguments first.
    """
    match words:
        case []:
            return False
        case [word] | ["-n", word]:
            return _is_non_empty(word)
        case ["-z" | "!", word]:
            return negate(_is_non_empty(word))
        case [comparison, _] | [_, comparison] if comparison in (*_EQUALITIES, *_COMPARISONS):
            return False
        case [left, comparison, right] if comparison in (*_EQUALITIES, *_COMPARISONS):
            return _compare(left, comparison, right)
        case ["!", "-n" | "-z", _] | ["!", _, "=" | "==" | "!=", _]:
            return negate(_evaluate_test_words(words[1:]))
    for joiner, join in (("-o", either), ("-a", both)):
        if joiner in words[2:]:
            index = words.index(joiner, 2)
            sides = words[:index], words[index + 1 :]
            # If an empty variable left one side a word short, the whole test would be an error.
            if all(len(side) > 2 or side[:1] in (["-n"], ["-z"]) for side in sides) and len(sides[1]) > 1:
                statuses = [_evaluate_test_words(side) for side in sides]
                unknowns = [status for status in statuses if isinstance(status, UnknownStatus)]
                return unknowns[0] if unknowns else join(*statuses)
    return UnknownStatus(first_unknown("".join(words)) or COMPUTED)


def _is_non_empty(value: str) -> ExitStatus:
    return UnknownStatus(name) if (name := first_unknown(value)) and not known_part(value) else bool(value)


def _compare(left: str, comparison: str, right: str) -> ExitStatus:
    if name := first_unknown(left + right):
        return UnknownStatus(name)
    if comparison in _EQUALITIES:
        return left != right if comparison == "!=" else left == right
    if comparison in _COMPARISONS and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", side) for side in (left, right)):
        return _COMPARISONS[comparison](int(left), int(right))
    return UnknownStatus()
