"""What the words of a shell script expand to, as far as the script itself tells."""

import operator
import re
from collections.abc import Callable, Iterator

from tree_sitter import Node

from kvconform.deployments.files.shell_state import ShellState, Values, line_of, source
from kvconform.deployments.files.unknowns import (
    COMPUTED,
    is_wide,
    known_part,
    narrowed,
    unknown,
    unknown_in,
    uses_its_word,
    widened,
)

# While a word is put together, one ends a field and the other keeps an empty one. No argument can hold them.
_BREAK, _KEEP = "\0", "\ue002"
EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_DEFAULTS = re.compile(r":?[-=+?]")
_RANGE = re.compile(r"\{(0|[1-9]\d{0,8})\.\.([1-9]\d{0,8}|0)\}")
_FILE_NAMES_OR_BRACES = re.compile(r"\*|\{.*(,|\.\.).*\}", re.DOTALL)
_ASSIGNS_IN_ARITHMETIC = re.compile(r"\+\+|--|(?<![=!<>])=(?!=)|<<=|>>=")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
}
_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")
_LARGEST_EXPONENT = 62


def _computed(node: Node) -> str:
    return unknown(COMPUTED, line_of(node))


def fields(node: Node, scope: ShellState) -> list[str]:
    """Return the words that a command gets for one word of the script."""
    if ends := _RANGE.fullmatch(source(node)):
        first, last = int(ends[1]), int(ends[2])
        scope.outside.budget.spend(steps=abs(last - first))
        return list(map(str, range(first, last + 1) if first <= last else range(first, last - 1, -1)))
    if _FILE_NAMES_OR_BRACES.search(_unquoted_text(node)):
        return [widened(_computed(node))]
    return [one.replace(_KEEP, "") for one in _expanded(node, scope, False).split(_BREAK) if one]


def whole(node: Node | None, scope: ShellState) -> str:
    """Return a word as it is assigned: in one piece."""
    return narrowed(_expanded(node, scope, True).replace(_BREAK, " ").replace(_KEEP, "")) if node else ""


def here_document(statement: Node, scope: ShellState) -> str | None:
    """Return what `cat <<EOF` would print."""
    redirects = statement.children_by_field_name("redirect")
    parts = {part.type: part for redirect in redirects for part in redirect.named_children}
    is_cat = source(statement.child_by_field_name("body")) == "cat"
    if not is_cat or "heredoc_body" not in parts or "pipeline" in parts:
        return None
    body, is_literal = parts["heredoc_body"], re.search(r"""['"\\]""", source(parts["heredoc_start"]))
    # The parser leaves the first line's indentation to no node.
    indentation = between(statement, body.start_byte - body.start_point[1], body.start_byte)
    text = indentation + (source(body) if is_literal else whole(body, scope))
    return re.sub(r"(?m)^\t+", "", text) if any(source(one).startswith("<<-") for one in redirects) else text


def forget_what_arithmetic_assigns(text: str, scope: ShellState, line: int) -> None:
    if _ASSIGNS_IN_ARITHMETIC.search(text):
        for name in re.findall(r"(?<![$\w{])[A-Za-z_]\w*", text):
            scope.forget(name, line)


def _unquoted_text(node: Node) -> str:
    """Return a word's own characters, with a letter for each part that is quoted or expanded."""
    if node.type in ("concatenation", "command_name"):
        return "".join(map(_unquoted_text, node.children))
    return re.sub(r"\\.", "x", source(node)) if node.type in ("word", "brace_expression") else "x"


def _expanded(node: Node, scope: ShellState, is_quoted: bool) -> str:
    text = source(node)
    match node.type:
        case "command_substitution":
            document = here_document(node.named_children[0], scope) if node.named_child_count == 1 else None
            return _as_fields(
                (_computed(node) if document is None else document.rstrip("\n"),), node, scope, is_quoted
            )
        case "arithmetic_expansion":
            value = _number(node.named_children[0], scope) if node.named_child_count == 1 else _computed(node)
            forget_what_arithmetic_assigns(text, scope, line_of(node))
            return value
        case "simple_expansion" | "expansion":
            return _variable(node, scope, is_quoted)
        case "raw_string":
            return _KEEP + text[1:-1]
        case "ansi_c_string":
            escaped = text[2:-1].encode("latin-1", "backslashreplace")
            return _KEEP + escaped.decode("unicode_escape", "replace").partition("\0")[0]
        case "string":
            start = node.start_byte + text.index('"') + 1
            return "".join(_inside_quotes(node, start, node.end_byte - 1, scope)) if text != '""' else _KEEP
        case "heredoc_body":
            return "".join(_inside_quotes(node, node.start_byte, node.end_byte, scope))
        case "concatenation" | "command_name":
            return _joined(node.children, node, scope, is_quoted)
        case "process_substitution" | "translated_string":
            return _computed(node)
    if re.search(r"(?<!\\)(\\\\)*(['\"`]|\$[\w{(@*#])", text):  # the parser took these for plain text
        return widened(_computed(node))
    return re.sub(r"\\(?:\n|(.))", r"\1", text if is_quoted else re.sub(r"(?<!\\)[ \t]+", _BREAK, text))


def _as_fields(values: Values, node: Node, scope: ShellState, is_quoted: bool) -> str:
    """Return the values of an expansion, split into words unless it is quoted."""
    scope.outside.budget.spend(sum(map(len, values)), steps=0)
    if is_quoted:
        return _BREAK.join(_KEEP + value for value in values)
    separators = "".join(scope.variables.get("IFS", ())[:1]) if scope.variables.get("IFS") else " \t\n"
    text = _BREAK.join(values)
    splits_unusually = unknown_in(separators) or set(separators.strip()) & set(known_part(text))
    if splits_unusually or ("*" in text and not unknown_in(text)):
        return widened(_computed(node))
    for space in set(separators) & set(" \t\n"):
        text = text.replace(space, _BREAK)
    return widened(text)


def between(parent: Node, start: int, end: int) -> str:
    return (parent.text or b"")[start - parent.start_byte : end - parent.start_byte].decode()


def _joined(parts: list[Node], parent: Node, scope: ShellState, is_quoted: bool) -> str:
    """The parser leaves the spaces in ${A:-b "c"} to no node."""
    joined = []
    for before, part in zip([None, *parts], parts, strict=False):
        gap = between(parent, before.end_byte, part.start_byte) if before else ""
        joined += [gap if is_quoted or not gap else _BREAK, _expanded(part, scope, is_quoted)]
    return "".join(joined)


def _inside_quotes(node: Node, start: int, end: int, scope: ShellState) -> Iterator[str]:
    escapable = "$`\\\\" if node.type == "heredoc_body" else '"$`\\\\'

    def literal(stop: int) -> str:
        text = between(node, start, stop)
        if re.search(r"(?<!\\)(\\\\)*(`|\$[\w{(])", text):  # the parser took an expansion for plain text
            return _computed(node)
        return re.sub(rf"\\(?:\n|([{escapable}]))", r"\1", text)

    for child in node.named_children:
        if child.type in EXPANSIONS:
            spaces = len(source(child)) - len(source(child).lstrip())  # the parser counts them to it
            yield literal(child.start_byte + spaces)
            yield _expanded(child, scope, True)
            start = child.end_byte
    yield literal(end)


def _variable(node: Node, scope: ShellState, is_quoted: bool) -> str:
    subject, *rest = node.children[1 : -1 if node.type == "expansion" else None] or [node]
    is_item, how = subject.type == "subscript", source(rest[0]) if rest else ""
    name = source(subject.children[0] if is_item else subject)
    index = whole(subject.child_by_field_name("index"), scope) if is_item else name if name in "@*" else "0"
    is_followed = subject.is_named or node.type == "simple_expansion"  # unlike ${#NAME}
    is_followed &= (not how or bool(_DEFAULTS.fullmatch(how))) and (index in "@*" or index.isdecimal())
    is_followed &= not (node.type == "simple_expansion" and re.match(r"\d\w", name))  # $1x is ${1}x
    if not is_followed or (index == "*" and is_quoted and "IFS" in scope.variables):
        return _computed(node) if is_quoted and "@" not in source(node) else widened(_computed(node))
    values = _items(scope.values(name, may_be_unset=bool(how) and not how.endswith("?")), index, is_quoted)
    value = " ".join(values) if values else None
    if how and value and not known_part(value) and how[0] == ":" and how != ":?":  # it may be empty
        return _as_fields((widened(value) if index == "@" else value,), node, scope, is_quoted)
    if not (how and uses_its_word(value, how)):
        values = () if how.endswith("+") else values
        return _as_fields(values if values or index == "@" else ("",), node, scope, is_quoted)
    if how.endswith("?"):
        return _as_fields((scope.outside.value(name),), node, scope, is_quoted)
    return _its_word(node, rest, name, scope, is_quoted)


def _its_word(node: Node, rest: list[Node], name: str, scope: ShellState, is_quoted: bool) -> str:
    """Return the word of an expansion such as ${NAME:-word}. `rest` begins with the operator."""
    how, parts = source(rest[0]), rest[1:]
    text = between(node, rest[0].end_byte, node.end_byte - 1)
    # Inside double quotes, single quotes and backslashes keep themselves. Outside, the word is split by IFS.
    specials = "'\\" if is_quoted else "*" + "".join(scope.variables.get("IFS", ())).strip()
    if set(specials) & set(text) or text != text.strip():
        word = widened(_computed(node))
    else:
        word = _joined(parts, node, scope, is_quoted or how.endswith("="))
    if not how.endswith("="):
        return _KEEP + word if is_quoted else word
    value = word.replace(_BREAK, " ").replace(_KEEP, "")
    scope.assign(name, [value], line_of(node))
    return _as_fields((value,), node, scope, is_quoted)


def _items(values: Values, index: str, is_quoted: bool) -> Values:
    if index == "@" or (index == "*" and not is_quoted):
        return values
    if index == "*":
        return (narrowed(" ".join(values)),) if values else ()
    wide = next(filter(is_wide, values[: int(index)]), None)
    return tuple(map(narrowed, (wide,) if wide else values[int(index) : int(index) + 1]))


def _number(node: Node, scope: ShellState) -> str:
    if node.type == "parenthesized_expression" and node.named_child_count == 1:
        return _number(node.named_children[0], scope)
    if node.type == "binary_expression":
        value = _calculated(node, scope)
    elif node.type == "variable_name":
        value = narrowed("".join(scope.values(source(node))[:1])) or "0"
    else:
        value = whole(node, scope) if node.type in ("number", *EXPANSIONS) else ""
    return value if _NUMBER.fullmatch(value) or unknown_in(value) else _computed(node)


def _calculated(node: Node, scope: ShellState) -> str:
    left, how, right = node.children[0], source(node.children[1]), node.children[-1]
    operands = [_number(side, scope) for side in (left, right)]
    if mark := next(filter(unknown_in, operands), None):
        return mark
    first, second = map(int, operands)
    # bash rounds towards zero, and groups a row of powers from the right.
    is_unfit = how in ("/", "%") and (first < 0 or second <= 0)
    is_unfit |= how in ("**", "<<") and not 0 <= second <= _LARGEST_EXPONENT
    is_unfit |= how == "**" and left.type == "binary_expression"
    return "" if is_unfit or how not in _ARITHMETIC else str(_ARITHMETIC[how](first, second))
