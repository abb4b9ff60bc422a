"""The commands that a shell script would run, found by reading it. docs/reference/shell.md has the subset."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from kvconform.deployments.files import shell_builtins as builtins
from kvconform.deployments.files.processes import DeclaredProcess, VisibleFiles
from kvconform.deployments.files.shell_flow import ControlFlow, Part, Unreachable
from kvconform.deployments.files.shell_state import (
    ARGUMENTS,
    FOLDER,
    ShellState,
    Truth,
    UnknownStatus,
    Values,
    line_of,
    source,
)
from kvconform.deployments.files.shell_tests import either, matches, negated, truth_of
from kvconform.deployments.files.shell_words import (
    between,
    fields,
    forget_what_arithmetic_assigns,
    here_document,
    whole,
)
from kvconform.deployments.files.unknowns import COMPUTED, ExternalVariables, is_wide, unknown, unknown_in
from kvconform.errors import InputError
from kvconform.support import limits

_COMMENT_IN_A_COMMAND = re.compile(r"`#[^`\n]*`")  # which the parser takes to run to the line's end
_OF_SEVERAL_STATEMENTS = ("program", "function_definition", "compound_statement")
_ENDS_A_SHELL_UNDER_ERREXIT = ("command", "test_command", "subshell", "pipeline", "variable_assignment")
# These only choose a Python or a toolchain, so one that is not at hand is taken to change nothing.
_ACTIVATION = re.compile(
    r"(^|/)(activate|conda\.sh|mamba\.sh|\.?bashrc|\.?(bash_)?profile|bin/env|setvars\.sh|set_env\.sh)$"
)
_ACTIVATION_HOOK = re.compile(r"\b(conda|mamba|micromamba|pyenv|pixi|direnv)\b")
_MOST_EXACT_PASSES = 100


def commands_in(
    script: str,
    shell: DeclaredProcess,
    outside: ExternalVariables,
    arguments: Sequence[str] | None = None,
    options: str = "",
) -> list[DeclaredProcess]:
    """Return each command that the script may run.

    `shell` is the process that would run the script, and `options` are the letters that it is started with.
    """
    variables: dict[str, Values] = {name: (value,) for name, value in shell.env.items()}
    if arguments is not None:
        variables[ARGUMENTS] = tuple(arguments)
    reader = _Reader(shell)
    scope = ShellState(outside, variables, set(shell.env), doubt=shell.doubt, condition=shell.condition)
    shebang = re.match(r"#!\S*sh -([a-z]+)\s", script)
    builtins.builtin(["set", f"-x{options}{shebang[1] if shebang else ''}"], scope, 1)
    with suppress(Unreachable):
        reader.script(script, scope)
    return reader.found


def _parsed(script: str) -> Node:
    if len(script) > limits.SCRIPT_CHARACTERS:
        raise InputError(f"a script is over the limit of {limits.SCRIPT_CHARACTERS:,} characters")
    if "\0" in script:
        raise InputError("a script cannot hold a NUL character")
    text = _COMMENT_IN_A_COMMAND.sub("", script) + "\n"
    return Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node


def _refuse_faulty(node: Node) -> None:
    """Only what would run, since the parser lacks a few forms that scripts use in their helpers."""
    has_parts = node.type in _OF_SEVERAL_STATEMENTS and not any(one.is_missing for one in node.children)
    if node.has_error and not has_parts:
        while faulty := [child for child in node.children if child.has_error]:
            node = faulty[0]
        raise InputError(f"line {line_of(node)} of the script cannot be read as shell")


def _ends_its_line(node: Node) -> bool:
    assert node.parent
    assert node.next_sibling
    return "\n" in between(node.parent, node.end_byte, node.next_sibling.start_byte).replace("\\\n", "")


def _substitutions(node: Node) -> Iterator[Node]:
    for child in node.named_children:
        if child.type in ("command_substitution", "process_substitution"):
            yield child
        else:
            yield from _substitutions(child)


@dataclass
class _Reader:
    shell: DeclaredProcess
    flow: ControlFlow = field(default_factory=ControlFlow)
    found: list[DeclaredProcess] = field(default_factory=list)
    trailing: dict[int, list[Node]] = field(default_factory=dict)
    """The words after a redirection, by the id of the command that they belong to."""
    is_tested: bool = False
    """A status is being asked for, so errexit does not apply."""
    is_in_background: bool = False
    is_in_a_loop: bool = False
    may_return: bool = False

    def script(self, text: str, scope: ShellState) -> Truth:
        scope.outside.budget.spend(len(text))
        return self._run(_parsed(text), scope)

    @contextmanager
    def _with(self, **settings: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def _all(self, nodes: Sequence[Node], scope: ShellState) -> Truth:
        truth: Truth = True
        for node in nodes:
            if node.next_sibling and node.next_sibling.type == "&":
                with self._with(is_in_background=True):
                    self._in_a_subshell(functools.partial(self._run, node), scope, node)
                truth = True
            elif node.is_named and node.type != "comment":
                truth = self._run(node, scope)
        return truth

    def _tested(self, nodes: Sequence[Node], scope: ShellState) -> Truth:
        with self._with(is_tested=True):
            return self._all(nodes, scope)

    def _run(self, node: Node, scope: ShellState) -> Truth:
        scope.outside.budget.spend()
        _refuse_faulty(node)
        truth = self._statement(node, scope)
        is_fatal = "errexit" in scope.options and not self.is_tested
        if truth is False and is_fatal and node.type in _ENDS_A_SHELL_UNDER_ERREXIT:
            self.flow.jump("exit", scope, False)
        return truth

    def _statement(self, node: Node, scope: ShellState) -> Truth:
        parts, line = node.named_children, line_of(node)
        if node.type in ("command", "variable_assignment", "declaration_command", "test_command"):
            for inner in _substitutions(node):
                with self._with(is_tested=True):
                    self._in_a_subshell(functools.partial(self._all, inner.named_children), scope, inner)
        match node.type:
            case "command":
                return self._command(node, scope)
            case "redirected_statement":
                return self._redirected(node, scope)
            case "variable_assignment":
                return builtins.assign(node, scope)
            case "declaration_command":
                return builtins.declare(node, scope)
            case "unset_command":
                return builtins.unset(self._words(parts, scope), scope, line)
            case "function_definition":
                scope.functions[source(parts[0])] = parts[1]
            case "test_command":
                return truth_of(node.children[1:-1], scope, is_double=source(node).startswith("[["))
            case "compound_statement" if node.children[0].type == "((":
                forget_what_arithmetic_assigns(source(node), scope, line)
                return UnknownStatus()
            case "negated_command":
                return negated(self._tested(parts, scope))
            case "list":
                return self.flow.chain(self._links(node, is_last=True), scope, line)
            case "pipeline":
                return self._pipeline(node, scope)
            case "subshell":
                return self._in_a_subshell(functools.partial(self._all, parts), scope, node)
            case "if_statement":
                return self._if(
                    node, [one for one in parts if one.type in ("elif_clause", "else_clause")], scope
                )
            case "case_statement":
                return self._case(
                    whole(parts[0], scope), [one for one in parts if one.type == "case_item"], scope
                )
            case "for_statement" | "c_style_for_statement" | "while_statement":
                with self._with(is_in_a_loop=True):
                    loop = self._while if node.type == "while_statement" else self._for
                    return self.flow.up_to("break", functools.partial(loop, node), scope, line)
            case "program" | "compound_statement" | "do_group" | "variable_assignments":
                return self._all(parts, scope)
            case _:
                scope.distrust(line, "has a construct that kvconform does not follow")
        return True

    def _words(self, nodes: Sequence[Node], scope: ShellState) -> list[str]:
        words: list[str] = []
        for node in nodes:
            words += (more := fields(node, scope))
            scope.outside.budget.spend(len(more))
        return words

    def _command(self, node: Node, scope: ShellState) -> Truth:
        nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        nodes += self.trailing.pop(node.id, [])
        prefixes = [one for one in node.named_children if one.type == "variable_assignment"]
        # The parser joins a line of several assignments to the command on the next line.
        for before in filter(_ends_its_line, node.children[:-1]):
            if before.type not in ("variable_assignment", "comment"):
                scope.distrust(line_of(before), "has a construct that kvconform does not follow")
            self._all([one for one in prefixes if one.end_byte <= before.end_byte], scope)
            prefixes = [one for one in prefixes if one.end_byte > before.end_byte]
        words, line = self._words(nodes, scope), line_of(node)
        if source(nodes[0]) == "time":
            words = words[1:]
            if all(re.match(r"\w+\+?=", word) for word in words):
                scope.distrust(line, "uses `time` in a way that kvconform does not follow")
        match words:
            case []:
                return self._all(prefixes, scope)
            case [first, *_] if re.match(r"--[a-z]", first):
                raise InputError(
                    f"line {line} of the script begins with a flag. The line before it "
                    "must end in a backslash, with nothing after that."
                )
            case [name, *arguments] if name in scope.functions:
                return self._call(name, arguments, prefixes, scope, line)
            case ["eval" | "source" | ".", *_] if prefixes:
                scope.distrust(line, f"sets a variable for `{words[0]}` alone")
                return UnknownStatus()
            case ["eval", *rest]:
                return self._eval(" ".join(rest), node, scope)
            case ["source" | ".", name, *arguments]:
                return self._source(name, arguments, scope, line)
            case ["test", *_]:
                return truth_of(nodes[1:], scope, is_double=False)
            case ["exit" | "return" | "break" | "continue", *_]:
                return self._jump(words, scope, line)
        if (truth := builtins.builtin(words, scope, line)) is not None:
            return truth
        self._start(words, prefixes, scope, line)
        if words[0] == "exec" and words[1:]:
            self.flow.jump("exit", scope, UnknownStatus())
        return UnknownStatus(unknown_in(words[0]) or COMPUTED)

    def _start(self, words: list[str], prefixes: list[Node], scope: ShellState, line: int) -> None:
        if words[0] == "sed" and any(re.match(r"-[a-zA-Z]*i|--in-place", word) for word in words):
            self._write(words[-1], unknown(COMPUTED, line), scope)
        scope = scope.copy()
        for prefix in prefixes:
            builtins.assign(prefix, scope)
            scope.exported.add(source(prefix.children[0]))
        exported = (name for name in scope.exported if name not in scope.arrays)
        env = {name: values[0] for name in exported if (values := scope.values(name, may_be_unset=True))}
        scope.outside.budget.spend(sum(map(len, env)))
        self.found.append(
            replace(
                self.shell,
                words=tuple(words),
                env=env,
                disk=replace(self._disk(scope), texts=dict(self.shell.disk.texts)),
                uses_entrypoint=False,
                doubt=scope.doubt,
                condition=scope.condition,
                is_in_background=self.is_in_background or self.shell.is_in_background,
            )
        )

    def _disk(self, scope: ShellState) -> VisibleFiles:
        return replace(
            self.shell.disk, within=self.shell.disk.within + "".join(scope.variables.get(FOLDER, ()))
        )

    def _write(self, name: str, text: str, scope: ShellState) -> None:
        scope.outside.budget.spend(len(self.shell.disk.texts))
        self.shell.disk.texts[os.path.normpath(name)] = text

    def _jump(self, words: list[str], scope: ShellState, line: int) -> Truth:
        status: Truth = (
            int(words[1]) == 0 if words[1:] and re.fullmatch(r"\d{1,2}", words[1]) else UnknownStatus()
        )
        match words:
            case ["exit", *_]:
                self.flow.jump("exit", scope, status)
            case ["return", *_] if self.may_return:
                self.flow.jump("return", scope, status)
            case ["break"] if self.is_in_a_loop:
                self.flow.jump("break", scope, True)
            case ["continue"] if self.is_in_a_loop:
                self.flow.jump("continue", scope, True)
        scope.distrust(line, f"uses `{words[0]}` in a way that kvconform does not follow")
        return UnknownStatus()

    def _call(
        self, name: str, arguments: list[str], prefixes: list[Node], scope: ShellState, line: int
    ) -> Truth:
        if not (body := scope.functions[name]):
            scope.distrust(line, f"calls {name}, whose definition depends on a condition")
            return UnknownStatus()
        outer = scope.hidden, scope.outer_locals
        scope.outer_locals, scope.hidden = scope.outer_locals | set(scope.hidden or ()), {}
        for prefix in prefixes:
            variable, values = builtins.assigned(prefix, scope)
            scope.hide(variable)
            scope.assign(variable, values, line)
            scope.exported.add(variable)
        scope.hide(ARGUMENTS)
        scope.variables[ARGUMENTS] = tuple(arguments)
        with self._with(may_return=True, is_in_a_loop=False):
            truth = self.flow.up_to("return", functools.partial(self._run, body), scope, line)
        for variable, (before, was_exported) in (scope.hidden or {}).items():
            scope.variables.pop(variable, None)
            scope.variables |= {} if before is None else {variable: before}
            (scope.exported.add if was_exported else scope.exported.discard)(variable)
        scope.hidden, scope.outer_locals = outer
        return truth

    def _eval(self, text: str, node: Node, scope: ShellState) -> Truth:
        if unknown_in(text) and _ACTIVATION_HOOK.search(source(node)):
            return UnknownStatus()
        # An unknown value in a flag is found out later. Anywhere else it could be any statement.
        if any(unknown_in(statement.strip().partition(" ")[0]) for statement in re.split(r"[;&|\n]", text)):
            scope.distrust(line_of(node), "gives `eval` a command that is not known")
            return UnknownStatus()
        return self.script(text, scope)

    def _source(self, name: str, arguments: list[str], scope: ShellState, line: int) -> Truth:
        disk = self._disk(scope)
        if (assigned := disk.variables_outside(name)) is not None:
            for variable, is_exported in assigned.items():
                scope.outside.budget.spend()
                scope.forget(variable, None)
                if is_exported or "allexport" in scope.options:
                    scope.exported.add(variable)
            return UnknownStatus()
        if _ACTIVATION.search(name) and (arguments or not disk.path_of(name)):
            return UnknownStatus()
        if (text := disk.text_of(name)) is None or unknown_in(text) or arguments:
            file = os.path.basename(name)  # noqa: PTH119
            fix = "Put a copy beside this file, or an empty file if it only holds secrets."
            scope.distrust(line, f"sources {'a file' if unknown_in(file) else file} that is not at hand", fix)
            return UnknownStatus()
        with self._with(may_return=True):
            return self.flow.up_to("return", functools.partial(self.script, text), scope, line)

    def _redirected(self, node: Node, scope: ShellState) -> Truth:
        body, redirects = node.child_by_field_name("body"), node.children_by_field_name("redirect")
        redirects += [part for redirect in redirects for part in redirect.children_by_field_name("redirect")]
        if any(redirect.child_by_field_name("right") for redirect in redirects):
            scope.distrust(line_of(node), "goes on with && or || after the start of a here-document")
        document, more = here_document(node, scope), []
        for redirect in redirects:
            destinations = redirect.children_by_field_name("destination")
            target = destinations[0] if destinations else None
            more += [*destinations[1:], *redirect.children_by_field_name("argument")]
            if target and (operator := re.match(r"[1&]?>[>|]?(?!&)", source(redirect))):
                is_known = document is not None and ">>" not in operator[0] and not scope.condition
                self._write(
                    whole(target, scope),
                    str(document) if is_known else unknown(COMPUTED, line_of(node)),
                    scope,
                )
        # The parser takes the arguments that follow a redirection for a part of it.
        last = body
        while last and last.type in ("list", "pipeline", "negated_command"):
            last = last.named_children[-1]
        if last and more:
            self.trailing[last.id] = [word for word in more if word]
        return self._run(body, scope) if body else True

    def _links(self, node: Node, is_last: bool) -> list[tuple[bool, Part]]:
        """Return the commands of a list, each with the status after which it runs."""
        if node.type != "list":
            return [(True, functools.partial(self._all if is_last else self._tested, [node]))]
        left, right = node.named_children[0], node.named_children[-1]
        is_and = any(child.type == "&&" for child in node.children)
        return [*self._links(left, False), (is_and, self._links(right, is_last)[0][1])]

    def _pipeline(self, node: Node, scope: ShellState) -> Truth:
        commands = [one for one in node.named_children if one.type != "comment"]
        if any(one.type in ("list", "redirected_statement") and _has_a_list(one) for one in commands):
            return self._misgrouped_pipeline(commands, node, scope)
        truths = [self._in_a_subshell(functools.partial(self._run, one), scope, one) for one in commands]
        is_plain = "pipefail" not in scope.options and commands[0].type != "negated_command"
        return truths[-1] if is_plain else UnknownStatus()

    def _misgrouped_pipeline(self, commands: list[Node], node: Node, scope: ShellState) -> Truth:
        """The parser reads `a && b 2>&1 | c` as `(a && b) | c`. The list's effects may or may not last."""
        for one in commands:
            part = functools.partial(self._tested, [one])
            until_exit = functools.partial(self.flow.up_to, "exit", part, line=line_of(node))
            with self._with(is_in_a_loop=False, may_return=False):
                self.flow.branch(UnknownStatus(), until_exit, lambda _: True, scope, line_of(node))
        return UnknownStatus()

    def _in_a_subshell(self, part: Part, scope: ShellState, node: Node) -> Truth:
        with self._with(is_in_a_loop=False, may_return=False):
            return self.flow.up_to("exit", part, scope.copy(), line_of(node))

    def _if(self, clause: Node, later: list[Node], scope: ShellState) -> Truth:
        parts = [one for one in clause.children if one not in later]
        then = next((place for place, one in enumerate(parts) if one.type == "then"), 0)
        otherwise = functools.partial(self._if, later[0], later[1:]) if later else lambda _: True
        truth = self._tested(parts[:then], scope)
        return self.flow.branch(
            truth, functools.partial(self._all, parts[then:]), otherwise, scope, line_of(clause)
        )

    def _case(self, value: str, items: list[Node], scope: ShellState) -> Truth:
        if not items:
            return True
        patterns, line = items[0].children_by_field_name("value"), line_of(items[0])
        truth: Truth = False
        for pattern in patterns:
            truth = either(truth, matches(value, pattern, scope))
        if truth is not False and any(child.type in (";&", ";;&") for child in items[0].children):
            scope.distrust(line, "falls through in a `case`")
        body = functools.partial(self._all, [one for one in items[0].named_children if one not in patterns])
        return self.flow.branch(truth, body, functools.partial(self._case, value, items[1:]), scope, line)

    def _pass(self, node: Node, scope: ShellState) -> Truth:
        body = functools.partial(self._run, node.named_children[-1])
        return self.flow.up_to("continue", body, scope, line_of(node))

    def _for(self, node: Node, scope: ShellState) -> Truth:
        variable, line = source(node.child_by_field_name("variable")), line_of(node)
        has_words = any(child.type == "in" for child in node.children)
        words = self._words(node.children_by_field_name("value"), scope) if has_words else scope.arguments()
        if node.children[0].type == "for" and variable and not any(map(is_wide, words)):
            truth: Truth = True
            for word in words:
                scope.assign(variable, [word], line)
                truth = self._pass(node, scope)
            return truth
        header = source(node).removesuffix(source(node.named_children[-1]))
        cause = UnknownStatus(unknown_in("".join(words)) or COMPUTED) if variable else UnknownStatus()

        def one_pass(scope: ShellState) -> Truth:
            if variable:
                scope.variables[variable] = (
                    unknown(cause.cause, line if cause == UnknownStatus() else None),
                )
            else:
                forget_what_arithmetic_assigns(header, scope, line)
            return self._pass(node, scope)

        if not variable:
            forget_what_arithmetic_assigns(header, scope, line)
        with self._repeating(cause, line, restarts=False):
            self.flow.repeat(one_pass, scope, cause, line)
        return UnknownStatus()

    def _while(self, node: Node, scope: ShellState) -> Truth:
        line, is_until = line_of(node), node.children[0].type == "until"

        def goes_on(scope: ShellState) -> Truth:
            truth = self._tested(node.named_children[:-1], scope)
            return negated(truth) if is_until else truth

        def one_pass(scope: ShellState) -> Truth:
            self._pass(node, scope)
            return goes_on(scope)

        status: Truth = True
        before, passes = None, 0
        while (truth := goes_on(scope)) is True and passes < _MOST_EXACT_PASSES and scope != before:
            before, passes = scope.copy(), passes + 1
            status = self._pass(node, scope)
        if truth is False:
            return status
        cause = truth if isinstance(truth, UnknownStatus) else UnknownStatus()
        with self._repeating(cause, line, restarts=True):
            self.flow.repeat(one_pass, scope, cause, line)
        if scope == before:  # nothing changes any more, so only a jump ends this loop
            raise Unreachable
        return UnknownStatus()

    @contextmanager
    def _repeating(self, cause: UnknownStatus, line: int, restarts: bool) -> Iterator[None]:
        """Note that the commands found meanwhile run an unknown number of times.

        With `restarts`, one that runs in the foreground is taken to be a single server that is restarted.
        """
        start, count = len(self.found), unknown(cause.cause, line if cause == UnknownStatus() else None)
        try:
            yield
        finally:
            for place, one in enumerate(self.found[start:], start):
                if (
                    one.is_in_background
                    or not restarts
                    or {"-d", "--detach", "-itd", "-dit"} & set(one.words)
                ):
                    self.found[place] = replace(one, replicas=count)


def _has_a_list(node: Node) -> bool:
    body = node.child_by_field_name("body")
    return node.type == "list" or (body is not None and body.type == "list")
