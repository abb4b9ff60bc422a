"""Expansion of the words in a shell script: quotes, variables, arithmetic and word splitting."""

import operator
import re
from collections.abc import Callable, Iterator

from tree_sitter import Node

from kvconform.deployments.files.shell_state import ShellState, Values, line_number, node_text
from kvconform.deployments.files.unknowns import (
    COMPUTED,
    expands_to_word,
    first_unknown,
    is_wide,
    known_part,
    narrow,
    unknown,
    widen,
)

# While a word is expanded, _BREAK separates its fields, and _KEEP stops an empty field from being dropped.
# No real argument can contain these characters.
_BREAK = "\0"
_KEEP = "\ue002"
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


def _unknown_result(node: Node) -> str:
    """Return the mark of an unknown value, for a syntax node that kvconform does not evaluate."""
    return unknown(COMPUTED, line_number(node))


def expand_to_words(node: Node, state: ShellState) -> list[str]:
    """Return the arguments that one word of a script expands to."""
    if ends := _RANGE.fullmatch(node_text(node)):
        first, last = int(ends[1]), int(ends[2])
        state.external.budget.spend(steps=abs(last - first))
        return list(map(str, range(first, last + 1) if first <= last else range(first, last - 1, -1)))
    if _FILE_NAMES_OR_BRACES.search(_unquoted_text(node)):
        return [widen(_unknown_result(node))]
    return [field.replace(_KEEP, "") for field in _expand(node, state, False).split(_BREAK) if field]


def expand_to_string(node: Node | None, state: ShellState) -> str:
    """Return what a word expands to in an assignment, where it is not split into several."""
    return narrow(_expand(node, state, True).replace(_BREAK, " ").replace(_KEEP, "")) if node else ""


def here_document(statement: Node, state: ShellState) -> str | None:
    """Return the text that a `cat <<EOF` statement prints, or None for any other statement."""
    redirects = statement.children_by_field_name("redirect")
    parts = {part.type: part for redirect in redirects for part in redirect.named_children}
    is_cat = node_text(statement.child_by_field_name("body")) == "cat"
    if not is_cat or "heredoc_body" not in parts or "pipeline" in parts:
        return None
    body = parts["heredoc_body"]
    is_literal = re.search(r"""['"\\]""", node_text(parts["heredoc_start"]))
    # The first line's indentation belongs to no syntax node, so it is taken from the source.
    indentation = source_between(statement, body.start_byte - body.start_point[1], body.start_byte)
    text = indentation + (node_text(body) if is_literal else expand_to_string(body, state))
    return (
        re.sub(r"(?m)^\t+", "", text)
        if any(node_text(redirect).startswith("<<-") for redirect in redirects)
        else text
    )


def forget_what_arithmetic_assigns(text: str, state: ShellState, line: int) -> None:
    """Make all the variables in an arithmetic expression unknown, if the expression assigns to any."""
    if _ASSIGNS_IN_ARITHMETIC.search(text):
        for name in re.findall(r"(?<![$\w{])[A-Za-z_]\w*", text):
            state.forget(name, line)


def _unquoted_text(node: Node) -> str:
    """Return a word's own characters, with a letter for each part that is quoted or expanded."""
    if node.type in ("concatenation", "command_name"):
        return "".join(map(_unquoted_text, node.children))
    return re.sub(r"\\.", "x", node_text(node)) if node.type in ("word", "brace_expression") else "x"


def _expand(node: Node, state: ShellState, is_quoted: bool) -> str:
    """Return the expansion of a syntax node, with `_BREAK` between its fields."""
    text = node_text(node)
    match node.type:
        case "command_substitution":
            document = here_document(node.named_children[0], state) if node.named_child_count == 1 else None
            return _split_fields(
                (_unknown_result(node) if document is None else document.rstrip("\n"),),
                node,
                state,
                is_quoted,
            )
        case "arithmetic_expansion":
            value = (
                _evaluate_arithmetic(node.named_children[0], state)
                if node.named_child_count == 1
                else _unknown_result(node)
            )
            forget_what_arithmetic_assigns(text, state, line_number(node))
            return value
        case "simple_expansion" | "expansion":
            return _expand_variable(node, state, is_quoted)
        case "raw_string":
            return _KEEP + text[1:-1]
        case "ansi_c_string":
            escaped = text[2:-1].encode("latin-1", "backslashreplace")
            return _KEEP + escaped.decode("unicode_escape", "replace").partition("\0")[0]
        case "string":
            start = node.start_byte + text.index('"') + 1
            return "".join(_expand_quoted(node, start, node.end_byte - 1, state)) if text != '""' else _KEEP
        case "heredoc_body":
            return "".join(_expand_quoted(node, node.start_byte, node.end_byte, state))
        case "concatenation" | "command_name":
            return _expand_parts(node.children, node, state, is_quoted)
        case "process_substitution" | "translated_string":
            return _unknown_result(node)
    # The parser sometimes mistakes a quote or an expansion for plain text.
    if re.search(r"(?<!\\)(\\\\)*(['\"`]|\$[\w{(@*#])", text):
        return widen(_unknown_result(node))
    return re.sub(r"\\(?:\n|(.))", r"\1", text if is_quoted else re.sub(r"(?<!\\)[ \t]+", _BREAK, text))


def _split_fields(values: Values, node: Node, state: ShellState, is_quoted: bool) -> str:
    """Return the values of a shell expansion, split into words unless the expansion is quoted."""
    state.external.budget.spend(sum(map(len, values)), steps=0)
    if is_quoted:
        return _BREAK.join(_KEEP + value for value in values)
    separators = "".join(state.variables.get("IFS", ())[:1]) if state.variables.get("IFS") else " \t\n"
    text = _BREAK.join(values)
    splits_unusually = first_unknown(separators) or set(separators.strip()) & set(known_part(text))
    if splits_unusually or ("*" in text and not first_unknown(text)):
        return widen(_unknown_result(node))
    for space in set(separators) & set(" \t\n"):
        text = text.replace(space, _BREAK)
    return widen(text)


def source_between(parent: Node, start: int, end: int) -> str:
    """Return the text of a syntax node between two byte offsets of the script."""
    return (parent.text or b"")[start - parent.start_byte : end - parent.start_byte].decode()


def _expand_parts(parts: list[Node], parent: Node, state: ShellState, is_quoted: bool) -> str:
    """Expand consecutive syntax nodes and join them.

    Spaces between them, as in ${A:-b "c"}, belong to no node, so they are taken from the source.
    """
    joined = []
    for before, part in zip([None, *parts], parts, strict=False):
        gap = source_between(parent, before.end_byte, part.start_byte) if before else ""
        joined += [gap if is_quoted or not gap else _BREAK, _expand(part, state, is_quoted)]
    return "".join(joined)


def _expand_quoted(node: Node, start: int, end: int, state: ShellState) -> Iterator[str]:
    """Yield the literal and the expanded pieces of a double-quoted string or a here-document."""
    escapable = "$`\\\\" if node.type == "heredoc_body" else '"$`\\\\'

    def literal(stop: int) -> str:
        text = source_between(node, start, stop)
        # The parser sometimes mistakes an expansion for plain text.
        if re.search(r"(?<!\\)(\\\\)*(`|\$[\w{(])", text):
            return _unknown_result(node)
        return re.sub(rf"\\(?:\n|([{escapable}]))", r"\1", text)

    for child in node.named_children:
        if child.type in EXPANSIONS:
            # The parser includes any spaces before an expansion in the expansion's node.
            spaces = len(node_text(child)) - len(node_text(child).lstrip())
            yield literal(child.start_byte + spaces)
            yield _expand(child, state, True)
            start = child.end_byte
    yield literal(end)


def _expand_variable(node: Node, state: ShellState, is_quoted: bool) -> str:
    """Expand $NAME, ${NAME[index]} or ${NAME:-word} and its variants. Any other form is unknown."""
    subject, *rest = node.children[1 : -1 if node.type == "expansion" else None] or [node]
    is_item = subject.type == "subscript"
    symbol = node_text(rest[0]) if rest else ""
    name = node_text(subject.children[0] if is_item else subject)
    if is_item:
        index = expand_to_string(subject.child_by_field_name("index"), state)
    else:
        index = name if name in "@*" else "0"
    is_followed = subject.is_named or node.type == "simple_expansion"  # This rules out ${#NAME}.
    is_followed &= (not symbol or bool(_DEFAULTS.fullmatch(symbol))) and (index in "@*" or index.isdecimal())
    is_followed &= not (node.type == "simple_expansion" and re.match(r"\d\w", name))  # $1x means ${1}x.
    if not is_followed or (index == "*" and is_quoted and "IFS" in state.variables):
        return (
            _unknown_result(node)
            if is_quoted and "@" not in node_text(node)
            else widen(_unknown_result(node))
        )
    values = _select_items(
        state.values(name, may_be_unset=bool(symbol) and not symbol.endswith("?")), index, is_quoted
    )
    value = " ".join(values) if values else None
    # A wholly unknown value may be empty, so whether the default applies is unknown too.
    if symbol and value and not known_part(value) and symbol[0] == ":" and symbol != ":?":
        return _split_fields((widen(value) if index == "@" else value,), node, state, is_quoted)
    if not (symbol and expands_to_word(value, symbol)):
        values = () if symbol.endswith("+") else values
        return _split_fields(values if values or index == "@" else ("",), node, state, is_quoted)
    if symbol.endswith("?"):
        return _split_fields((state.external.value(name),), node, state, is_quoted)
    return _expand_default_word(node, rest, name, state, is_quoted)


def _expand_default_word(node: Node, rest: list[Node], name: str, state: ShellState, is_quoted: bool) -> str:
    """Expand the `word` of an expansion such as ${NAME:-word}. `rest` begins with the operator."""
    symbol = node_text(rest[0])
    parts = rest[1:]
    text = source_between(node, rest[0].end_byte, node.end_byte - 1)
    # Inside double quotes, single quotes and backslashes are literal. Outside, IFS splits the word.
    specials = "'\\" if is_quoted else "*" + "".join(state.variables.get("IFS", ())).strip()
    if set(specials) & set(text) or text != text.strip():
        word = widen(_unknown_result(node))
    else:
        word = _expand_parts(parts, node, state, is_quoted or symbol.endswith("="))
    if not symbol.endswith("="):
        return _KEEP + word if is_quoted else word
    value = word.replace(_BREAK, " ").replace(_KEEP, "")
    state.assign(name, [value], line_number(node))
    return _split_fields((value,), node, state, is_quoted)


def _select_items(values: Values, index: str, is_quoted: bool) -> Values:
    """Return the items of an array that an index selects: all of them for @ or *, or else one."""
    if index == "@" or (index == "*" and not is_quoted):
        return values
    if index == "*":
        return (narrow(" ".join(values)),) if values else ()
    wide = next(filter(is_wide, values[: int(index)]), None)
    return tuple(map(narrow, (wide,) if wide else values[int(index) : int(index) + 1]))


def _evaluate_arithmetic(node: Node, state: ShellState) -> str:
    """Return the value of an arithmetic expression as text, or the mark of an unknown value."""
    if node.type == "parenthesized_expression" and node.named_child_count == 1:
        return _evaluate_arithmetic(node.named_children[0], state)
    if node.type == "binary_expression":
        value = _evaluate_binary(node, state)
    elif node.type == "variable_name":
        value = narrow("".join(state.values(node_text(node))[:1])) or "0"
    else:
        value = expand_to_string(node, state) if node.type in ("number", *EXPANSIONS) else ""
    return value if _NUMBER.fullmatch(value) or first_unknown(value) else _unknown_result(node)


def _evaluate_binary(node: Node, state: ShellState) -> str:
    """Return the result of a binary arithmetic expression, or "" if the operation is not supported."""
    left = node.children[0]
    symbol = node_text(node.children[1])
    right = node.children[-1]
    operands = [_evaluate_arithmetic(side, state) for side in (left, right)]
    if mark := next(filter(first_unknown, operands), None):
        return mark
    first, second = map(int, operands)
    # bash rounds towards zero and groups chained powers from the right, so those cases are not evaluated.
    is_unsupported = symbol in ("/", "%") and (first < 0 or second <= 0)
    is_unsupported |= symbol in ("**", "<<") and not 0 <= second <= _LARGEST_EXPONENT
    is_unsupported |= symbol == "**" and left.type == "binary_expression"
    return "" if is_unsupported or symbol not in _ARITHMETIC else str(_ARITHMETIC[symbol](first, second))
