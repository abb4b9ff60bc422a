"""What the words of a shell script expand to, as far as the script itself tells."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from kvconform.deployments.files.unknowns import COMPUTED, Outside, unknown, unknown_in, with_default

# While a word is put together, one ends a field and the other keeps an empty one. No argument can hold them.
_BREAK, _KEEP = "\0", "\ue002"
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_DEFAULTS = re.compile(r":?[-=+?]")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
}
_LARGEST_EXPONENT, _MOST_DIGITS = 64, 18


def source(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


@dataclass(frozen=True)
class Scope:
    outside: Outside
    variables: dict[str, list[str]] = field(default_factory=dict)
    """Each is an array, as in bash."""
    arguments: tuple[str, ...] | None = None
    """None for the script's own, which only the user knows."""

    def copy(self) -> "Scope":
        return replace(self, variables=dict(self.variables))

    def values(self, name: str, may_be_unset: bool = False) -> list[str] | None:
        if name in self.variables:
            return self.variables[name]
        if name in ("@", "*", "#"):
            return [str(len(self._all_arguments()))] if name == "#" else self._all_arguments()
        if name.isdecimal() and name != "0" and self.arguments is not None:
            return list(self.arguments[int(name) - 1 : int(name)]) or (None if may_be_unset else [""])
        value = self.outside.if_set(name) if may_be_unset else self.outside.value(name)
        return None if value is None else [value]

    def _all_arguments(self) -> list[str]:
        if self.arguments is not None:
            return list(self.arguments)
        found: list[str] = []
        while (argument := self.outside.if_set(str(len(found) + 1))) is not None:
            found.append(argument)
        return found


def fields(node: Node, scope: Scope) -> list[str]:
    """As a command gets them."""
    if node.type == "brace_expression":
        first, last = (int(source(one)[:4]) for one in node.named_children)
        return list(map(str, range(first, last + 1)))
    return [one.replace(_KEEP, "") for one in _expanded(node, scope, False).split(_BREAK) if one]


def whole(node: Node | None, scope: Scope) -> str:
    """As it is assigned: in one piece."""
    return _expanded(node, scope, True).replace(_BREAK, " ").replace(_KEEP, "") if node else ""


def here_document(statement: Node, scope: Scope) -> str | None:
    """What `cat <<EOF` would print."""
    parts = {
        part.type: part
        for redirect in statement.children_by_field_name("redirect")
        for part in redirect.named_children
    }
    if (
        source(statement.child_by_field_name("body")) != "cat"
        or "heredoc_body" not in parts
        or "pipeline" in parts
    ):
        return None
    is_literal = source(parts["heredoc_start"])[0] in "'\"\\"
    return source(parts["heredoc_body"]) if is_literal else whole(parts["heredoc_body"], scope)


def _expanded(node: Node, scope: Scope, is_quoted: bool) -> str:
    text = source(node)
    if node.type in _EXPANSIONS:
        values = _values(node, scope, is_quoted)
        if is_quoted:
            return _BREAK.join(_KEEP + value for value in values)
        return re.sub(r"\s+", _BREAK, " ".join(values))
    match node.type:
        case "raw_string":
            return _KEEP + text[1:-1]
        case "ansi_c_string":
            return _KEEP + text[2:-1].encode("latin-1", "backslashreplace").decode(
                "unicode_escape", "replace"
            )
        case "string":
            start = node.start_byte + text.index('"') + 1
            return "".join(_inside_quotes(node, start, node.end_byte - 1, scope)) if text != '""' else _KEEP
        case "heredoc_body":
            return "".join(_inside_quotes(node, node.start_byte, node.end_byte, scope))
        case "concatenation" | "command_name":
            return _joined(node.children, node, scope, is_quoted)
        case "process_substitution":
            return unknown(COMPUTED)
    return re.sub(r"\\(?:\n|(.))", r"\1", text if is_quoted else re.sub(r"(?<!\\)\s+", _BREAK, text))


def _between(parent: Node, start: int, end: int) -> str:
    return (parent.text or b"")[start - parent.start_byte : end - parent.start_byte].decode()


def _joined(parts: list[Node], parent: Node, scope: Scope, is_quoted: bool) -> str:
    """The parser leaves the spaces in ${A:-b "c"} to no node."""
    joined = ""
    for before, part in zip([None, *parts], parts, strict=False):
        gap = _between(parent, before.end_byte, part.start_byte) if before else ""
        joined += (gap if is_quoted or not gap else _BREAK) + _expanded(part, scope, is_quoted)
    return joined


def _inside_quotes(node: Node, start: int, end: int, scope: Scope) -> Iterator[str]:
    def literal(stop: int) -> str:
        return re.sub(r'\\(?:\n|(["$`\\]))', r"\1", _between(node, start, stop))

    for child in node.named_children:
        if child.type in _EXPANSIONS:
            spaces = len(source(child)) - len(source(child).lstrip())  # the parser counts them to it
            yield literal(child.start_byte + spaces)
            yield _expanded(child, scope, True)
            start = child.end_byte
    yield literal(end)


def _values(node: Node, scope: Scope, is_quoted: bool) -> list[str]:
    if node.type == "command_substitution":
        document = here_document(node.named_children[0], scope) if node.named_child_count == 1 else None
        return [unknown(COMPUTED) if document is None else document.rstrip("\n")]
    if node.type == "arithmetic_expansion":
        return [_number(node.named_children[0], scope) if node.named_children else "0"]
    subject, *rest = node.children[1 : -1 if node.type == "expansion" else None] or [node]
    if not subject.is_named and node.type == "expansion":  # as in ${#NAME}
        return [unknown(COMPUTED)]
    is_item = subject.type == "subscript"
    name = source(subject.children[0] if is_item else subject)
    index = whole(subject.child_by_field_name("index"), scope) if is_item else name if name in "@*" else "0"
    how = source(rest[0]) if rest else ""
    if (how and not _DEFAULTS.fullmatch(how)) or not (index in ("@", "*") or index.isdecimal()):
        return [unknown(COMPUTED)]
    values = scope.values(name, may_be_unset=bool(how) and not how.endswith("?"))
    if values is not None and index != "@":
        values = [" ".join(values if index == "*" else values[int(index) : int(index) + 1])]
    if not how:
        return values or []
    value = " ".join(values) if values else None
    word = _joined(rest[1:], node, scope, is_quoted)
    chosen = with_default(value, how, word)
    if chosen == value and values:
        return values
    if how.endswith("=") and chosen is not None:
        scope.variables[name] = [chosen.replace(_BREAK, " ").replace(_KEEP, "")]
    return [scope.outside.value(name) if chosen is None else chosen]


def _number(node: Node, scope: Scope) -> str:
    if node.type == "parenthesized_expression":
        return _number(node.named_children[0], scope)
    if node.type == "variable_name":
        return " ".join(scope.values(source(node)) or ["0"])
    if node.type != "binary_expression":
        return whole(node, scope) if node.type in ("number", *_EXPANSIONS) else unknown(COMPUTED)
    left, how, right = node.children[0], source(node.children[1]), node.children[-1]
    operands = [_number(side, scope) for side in (left, right)]
    if not all(re.fullmatch(rf"-?\d{{1,{_MOST_DIGITS}}}", one) for one in operands):
        return unknown(unknown_in("".join(operands)) or COMPUTED)
    first, second = map(int, operands)
    is_unfit = (how in "/%" and not second) or (how in ("**", "<<") and not 0 <= second <= _LARGEST_EXPONENT)
    return unknown(COMPUTED) if is_unfit or how not in _ARITHMETIC else str(_ARITHMETIC[how](first, second))
