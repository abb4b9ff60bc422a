"""The reader for shell scripts, which finds the commands that a script would run without running it.

docs/reference/shell.md describes the subset of bash that is understood.
"""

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
    ExitStatus,
    ShellState,
    UnknownStatus,
    Values,
    line_number,
    node_text,
)
from kvconform.deployments.files.shell_tests import either, evaluate_test, matches, negate
from kvconform.deployments.files.shell_words import (
    expand_to_string,
    expand_to_words,
    forget_what_arithmetic_assigns,
    here_document,
    source_between,
)
from kvconform.deployments.files.unknowns import COMPUTED, ExternalVariables, first_unknown, is_wide, unknown
from kvconform.errors import InputError
from kvconform.support import limits

_COMMENT_IN_A_COMMAND = re.compile(r"`#[^`\n]*`")  # The parser would extend such a comment to the line's end.
_STATEMENT_CONTAINERS = ("program", "function_definition", "compound_statement")
_ENDS_A_SHELL_UNDER_ERREXIT = ("command", "test_command", "subshell", "pipeline", "variable_assignment")
# These scripts only select a Python or a toolchain, so a missing one is assumed to change nothing.
_ACTIVATION = re.compile(
    r"(^|/)(activate|conda\.sh|mamba\.sh|\.?bashrc|\.?(bash_)?profile|bin/env|setvars\.sh|set_env\.sh)$"
)
_ACTIVATION_HOOK = re.compile(r"\b(conda|mamba|micromamba|pyenv|pixi|direnv)\b")
_MAX_EXACT_ITERATIONS = 100


def find_commands(
    script: str,
    shell: DeclaredProcess,
    external: ExternalVariables,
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
    state = ShellState(
        external, variables, set(shell.env), refusal_reason=shell.refusal_reason, condition=shell.condition
    )
    shebang = re.match(r"#!\S*sh -([a-z]+)\s", script)
    builtins.run_builtin(["set", f"-x{options}{shebang[1] if shebang else ''}"], state, 1)
    with suppress(Unreachable):
        reader.script(script, state)
    return reader.found


def _parse(script: str) -> Node:
    if len(script) > limits.SCRIPT_CHARACTERS:
        raise InputError(f"a script is over the limit of {limits.SCRIPT_CHARACTERS:,} characters.")
    if "\0" in script:
        raise InputError("a script cannot hold a NUL character. Check that it is a text file.")
    text = _COMMENT_IN_A_COMMAND.sub("", script) + "\n"
    return Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node


def _reject_syntax_errors(node: Node) -> None:
    """Raise InputError if a statement that is about to run has a syntax error.

    Statements that never run are not checked, because the parser lacks a few forms that scripts use in their
    helper functions.
    """
    has_parts = node.type in _STATEMENT_CONTAINERS and not any(child.is_missing for child in node.children)
    if node.has_error and not has_parts:
        while faulty := [child for child in node.children if child.has_error]:
            node = faulty[0]
        raise InputError(f"line {line_number(node)} of the script cannot be read as shell syntax.")


def _ends_its_line(node: Node) -> bool:
    """Return whether an unescaped line break follows a syntax node."""
    assert node.parent
    assert node.next_sibling
    return "\n" in source_between(node.parent, node.end_byte, node.next_sibling.start_byte).replace(
        "\\\n", ""
    )


def _substitutions(node: Node) -> Iterator[Node]:
    """Yield the outermost command and process substitutions within a syntax node."""
    for child in node.named_children:
        if child.type in ("command_substitution", "process_substitution"):
            yield child
        else:
            yield from _substitutions(child)


@dataclass
class _Reader:
    """A `_Reader` walks a script's syntax tree, tracks the shell's state and collects each command.

    Most methods follow one kind of statement, and return its exit status.
    """

    shell: DeclaredProcess
    flow: ControlFlow = field(default_factory=ControlFlow)
    found: list[DeclaredProcess] = field(default_factory=list)
    trailing: dict[int, list[Node]] = field(default_factory=dict)
    """The arguments that follow a redirection, by the node id of the command that they belong to."""
    is_in_a_condition: bool = False
    """True while an exit status is being tested, as by `if`, so that `set -e` does not apply."""
    is_in_background: bool = False
    is_in_a_loop: bool = False
    may_return: bool = False

    def script(self, text: str, state: ShellState) -> ExitStatus:
        """Parse and follow the text of a script, and return its exit status."""
        state.external.budget.spend(len(text))
        return self._run(_parse(text), state)

    @contextmanager
    def _override(self, **settings: object) -> Iterator[None]:
        """Set attributes of the reader for the duration of a `with` block."""
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def _run_all(self, nodes: Sequence[Node], state: ShellState) -> ExitStatus:
        status: ExitStatus = True
        for node in nodes:
            if node.next_sibling and node.next_sibling.type == "&":
                with self._override(is_in_background=True):
                    self._run_in_subshell(functools.partial(self._run, node), state, node)
                status = True
            elif node.is_named and node.type != "comment":
                status = self._run(node, state)
        return status

    def _run_as_condition(self, nodes: Sequence[Node], state: ShellState) -> ExitStatus:
        with self._override(is_in_a_condition=True):
            return self._run_all(nodes, state)

    def _run(self, node: Node, state: ShellState) -> ExitStatus:
        """Follow one statement, and exit the shell if it fails under `set -e`."""
        state.external.budget.spend()
        _reject_syntax_errors(node)
        status = self._statement(node, state)
        is_fatal = "errexit" in state.options and not self.is_in_a_condition
        if status is False and is_fatal and node.type in _ENDS_A_SHELL_UNDER_ERREXIT:
            self.flow.jump("exit", state, False)
        return status

    def _statement(self, node: Node, state: ShellState) -> ExitStatus:
        parts = node.named_children
        line = line_number(node)
        if node.type in ("command", "variable_assignment", "declaration_command", "test_command"):
            for inner in _substitutions(node):
                with self._override(is_in_a_condition=True):
                    self._run_in_subshell(
                        functools.partial(self._run_all, inner.named_children), state, inner
                    )
        match node.type:
            case "command":
                return self._command(node, state)
            case "redirected_statement":
                return self._redirected_statement(node, state)
            case "variable_assignment":
                return builtins.assign(node, state)
            case "declaration_command":
                return builtins.declare(node, state)
            case "unset_command":
                return builtins.unset(self._words(parts, state), state, line)
            case "function_definition":
                state.functions[node_text(parts[0])] = parts[1]
            case "test_command":
                return evaluate_test(node.children[1:-1], state, is_double=node_text(node).startswith("[["))
            case "compound_statement" if node.children[0].type == "((":
                forget_what_arithmetic_assigns(node_text(node), state, line)
                return UnknownStatus()
            case "negated_command":
                return negate(self._run_as_condition(parts, state))
            case "list":
                return self.flow.chain(self._list_commands(node, is_last=True), state, line)
            case "pipeline":
                return self._pipeline(node, state)
            case "subshell":
                return self._run_in_subshell(functools.partial(self._run_all, parts), state, node)
            case "if_statement":
                return self._if(
                    node, [child for child in parts if child.type in ("elif_clause", "else_clause")], state
                )
            case "case_statement":
                return self._case(
                    expand_to_string(parts[0], state),
                    [child for child in parts if child.type == "case_item"],
                    state,
                )
            case "for_statement" | "c_style_for_statement" | "while_statement":
                with self._override(is_in_a_loop=True):
                    loop = self._while if node.type == "while_statement" else self._for
                    return self.flow.run_until_jump("break", functools.partial(loop, node), state, line)
            case "program" | "compound_statement" | "do_group" | "variable_assignments":
                return self._run_all(parts, state)
            case _:
                state.mark_unreliable(line, "has a construct that kvconform does not follow")
        return True

    def _words(self, nodes: Sequence[Node], state: ShellState) -> list[str]:
        words: list[str] = []
        for node in nodes:
            expanded = expand_to_words(node, state)
            words += expanded
            state.external.budget.spend(len(expanded))
        return words

    def _command(self, node: Node, state: ShellState) -> ExitStatus:
        nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        nodes += self.trailing.pop(node.id, [])
        prefixes = [child for child in node.named_children if child.type == "variable_assignment"]
        # The parser joins a line of several assignments to the command on the next line.
        for before in filter(_ends_its_line, node.children[:-1]):
            if before.type not in ("variable_assignment", "comment"):
                state.mark_unreliable(line_number(before), "has a construct that kvconform does not follow")
            self._run_all([child for child in prefixes if child.end_byte <= before.end_byte], state)
            prefixes = [child for child in prefixes if child.end_byte > before.end_byte]
        words = self._words(nodes, state)
        line = line_number(node)
        if node_text(nodes[0]) == "time":
            words = words[1:]
            if all(re.match(r"\w+\+?=", word) for word in words):
                state.mark_unreliable(line, "uses `time` in a way that kvconform does not follow")
        match words:
            case []:
                return self._run_all(prefixes, state)
            case [first, *_] if re.match(r"--[a-z]", first):
                raise InputError(
                    f"line {line} of the script begins with a flag. The line before it "
                    "must end in a backslash, with nothing after that."
                )
            case [name, *arguments] if name in state.functions:
                return self._call(name, arguments, prefixes, state, line)
            case ["eval" | "source" | ".", *_] if prefixes:
                state.mark_unreliable(line, f"sets a variable only for one `{words[0]}` command")
                return UnknownStatus()
            case ["eval", *rest]:
                return self._eval(" ".join(rest), node, state)
            case ["source" | ".", name, *arguments]:
                return self._source(name, arguments, state, line)
            case ["test", *_]:
                return evaluate_test(nodes[1:], state, is_double=False)
            case ["exit" | "return" | "break" | "continue", *_]:
                return self._jump(words, state, line)
        if (status := builtins.run_builtin(words, state, line)) is not None:
            return status
        self._record_command(words, prefixes, state, line)
        if words[0] == "exec" and words[1:]:
            self.flow.jump("exit", state, UnknownStatus())
        return UnknownStatus(first_unknown(words[0]) or COMPUTED)

    def _record_command(self, words: list[str], prefixes: list[Node], state: ShellState, line: int) -> None:
        """Record a command that the script runs, with the variables that it gets."""
        if words[0] == "sed" and any(re.match(r"-[a-zA-Z]*i|--in-place", word) for word in words):
            self._write(words[-1], unknown(COMPUTED, line), state)
        state = state.copy()
        for prefix in prefixes:
            builtins.assign(prefix, state)
            state.exported.add(node_text(prefix.children[0]))
        exported = (name for name in state.exported if name not in state.arrays)
        env = {name: values[0] for name in exported if (values := state.values(name, may_be_unset=True))}
        state.external.budget.spend(sum(map(len, env)))
        self.found.append(
            replace(
                self.shell,
                words=tuple(words),
                env=env,
                visible_files=replace(self._visible_files(state), texts=dict(self.shell.visible_files.texts)),
                uses_entrypoint=False,
                refusal_reason=state.refusal_reason,
                condition=state.condition,
                is_in_background=self.is_in_background or self.shell.is_in_background,
            )
        )

    def _visible_files(self, state: ShellState) -> VisibleFiles:
        return replace(
            self.shell.visible_files,
            within=self.shell.visible_files.within + "".join(state.variables.get(FOLDER, ())),
        )

    def _write(self, name: str, text: str, state: ShellState) -> None:
        """Remember the text that the script writes to a file. Nothing is written to disk."""
        state.external.budget.spend(len(self.shell.visible_files.texts))
        self.shell.visible_files.texts[os.path.normpath(name)] = text

    def _jump(self, words: list[str], state: ShellState, line: int) -> ExitStatus:
        """Follow `exit`, `return`, `break` or `continue`."""
        status: ExitStatus = (
            int(words[1]) == 0 if words[1:] and re.fullmatch(r"\d{1,2}", words[1]) else UnknownStatus()
        )
        match words:
            case ["exit", *_]:
                self.flow.jump("exit", state, status)
            case ["return", *_] if self.may_return:
                self.flow.jump("return", state, status)
            case ["break"] if self.is_in_a_loop:
                self.flow.jump("break", state, True)
            case ["continue"] if self.is_in_a_loop:
                self.flow.jump("continue", state, True)
        state.mark_unreliable(line, f"uses `{words[0]}` in a way that kvconform does not follow")
        return UnknownStatus()

    def _call(
        self, name: str, arguments: list[str], prefixes: list[Node], state: ShellState, line: int
    ) -> ExitStatus:
        """Follow a call of a shell function, and then restore the variables that it made local."""
        if not (body := state.functions[name]):
            state.mark_unreliable(line, f"calls {name}, whose definition depends on a condition")
            return UnknownStatus()
        outer = state.shadowed, state.outer_locals
        state.outer_locals = state.outer_locals | set(state.shadowed or ())
        state.shadowed = {}
        for prefix in prefixes:
            variable, values = builtins.evaluate_assignment(prefix, state)
            state.make_local(variable)
            state.assign(variable, values, line)
            state.exported.add(variable)
        state.make_local(ARGUMENTS)
        state.variables[ARGUMENTS] = tuple(arguments)
        with self._override(may_return=True, is_in_a_loop=False):
            status = self.flow.run_until_jump("return", functools.partial(self._run, body), state, line)
        for variable, (before, was_exported) in (state.shadowed or {}).items():
            state.variables.pop(variable, None)
            if before is not None:
                state.variables[variable] = before
            if was_exported:
                state.exported.add(variable)
            else:
                state.exported.discard(variable)
        state.shadowed, state.outer_locals = outer
        return status

    def _eval(self, text: str, node: Node, state: ShellState) -> ExitStatus:
        if first_unknown(text) and _ACTIVATION_HOOK.search(node_text(node)):
            return UnknownStatus()
        # An unknown value in an argument is reported later. As a command's name, it could be any statement.
        if any(
            first_unknown(statement.strip().partition(" ")[0]) for statement in re.split(r"[;&|\n]", text)
        ):
            state.mark_unreliable(line_number(node), "gives `eval` a command that is only known at run time")
            return UnknownStatus()
        return self.script(text, state)

    def _source(self, name: str, arguments: list[str], state: ShellState, line: int) -> ExitStatus:
        visible_files = self._visible_files(state)
        if (file_variables := visible_files.variables_outside(name)) is not None:
            for variable, is_exported in file_variables.items():
                state.external.budget.spend()
                state.forget(variable, None)
                if is_exported or "allexport" in state.options:
                    state.exported.add(variable)
            return UnknownStatus()
        if _ACTIVATION.search(name) and (arguments or not visible_files.path_of(name)):
            return UnknownStatus()
        if (text := visible_files.text_of(name)) is None or first_unknown(text) or arguments:
            file = os.path.basename(name)  # noqa: PTH119
            shown = "a file" if first_unknown(file) else f"a file ({file})"
            fix = "Put a copy beside the deployment file, or an empty file if it only holds secrets."
            state.mark_unreliable(line, f"sources {shown} that kvconform cannot find or follow", fix)
            return UnknownStatus()
        with self._override(may_return=True):
            return self.flow.run_until_jump("return", functools.partial(self.script, text), state, line)

    def _redirected_statement(self, node: Node, state: ShellState) -> ExitStatus:
        body = node.child_by_field_name("body")
        redirects = node.children_by_field_name("redirect")
        redirects += [part for redirect in redirects for part in redirect.children_by_field_name("redirect")]
        if any(redirect.child_by_field_name("right") for redirect in redirects):
            state.mark_unreliable(
                line_number(node), "continues with && or || after the start of a here-document"
            )
        document = here_document(node, state)
        arguments = []
        for redirect in redirects:
            destinations = redirect.children_by_field_name("destination")
            target = destinations[0] if destinations else None
            arguments += [*destinations[1:], *redirect.children_by_field_name("argument")]
            if target and (operator := re.match(r"[1&]?>[>|]?(?!&)", node_text(redirect))):
                is_known = document is not None and ">>" not in operator[0] and not state.condition
                self._write(
                    expand_to_string(target, state),
                    str(document) if is_known else unknown(COMPUTED, line_number(node)),
                    state,
                )
        # The parser treats the arguments after a redirection as part of it, but they belong to the command.
        last = body
        while last and last.type in ("list", "pipeline", "negated_command"):
            last = last.named_children[-1]
        if last and arguments:
            self.trailing[last.id] = [word for word in arguments if word]
        return self._run(body, state) if body else True

    def _list_commands(self, node: Node, is_last: bool) -> list[tuple[bool, Part]]:
        """Return the commands of an && or || list, each with the exit status after which it runs."""
        if node.type != "list":
            return [(True, functools.partial(self._run_all if is_last else self._run_as_condition, [node]))]
        left = node.named_children[0]
        right = node.named_children[-1]
        is_and = any(child.type == "&&" for child in node.children)
        return [*self._list_commands(left, False), (is_and, self._list_commands(right, is_last)[0][1])]

    def _pipeline(self, node: Node, state: ShellState) -> ExitStatus:
        commands = [command for command in node.named_children if command.type != "comment"]
        if any(
            command.type in ("list", "redirected_statement") and _has_a_list(command) for command in commands
        ):
            return self._misgrouped_pipeline(commands, node, state)
        statuses = [
            self._run_in_subshell(functools.partial(self._run, command), state, command)
            for command in commands
        ]
        is_plain = "pipefail" not in state.options and commands[0].type != "negated_command"
        return statuses[-1] if is_plain else UnknownStatus()

    def _misgrouped_pipeline(self, commands: list[Node], node: Node, state: ShellState) -> ExitStatus:
        """Follow `a && b 2>&1 | c`, which the parser wrongly groups as `(a && b) | c`.

        The list's changes to the shell's state may or may not last, so both outcomes are followed.
        """
        for command in commands:
            part = functools.partial(self._run_as_condition, [command])
            until_exit = functools.partial(self.flow.run_until_jump, "exit", part, line=line_number(node))
            with self._override(is_in_a_loop=False, may_return=False):
                self.flow.branch(UnknownStatus(), until_exit, lambda _: True, state, line_number(node))
        return UnknownStatus()

    def _run_in_subshell(self, part: Part, state: ShellState, node: Node) -> ExitStatus:
        with self._override(is_in_a_loop=False, may_return=False):
            return self.flow.run_until_jump("exit", part, state.copy(), line_number(node))

    def _if(self, clause: Node, later: list[Node], state: ShellState) -> ExitStatus:
        parts = [child for child in clause.children if child not in later]
        then = next((index for index, child in enumerate(parts) if child.type == "then"), 0)
        otherwise = functools.partial(self._if, later[0], later[1:]) if later else lambda _: True
        status = self._run_as_condition(parts[:then], state)
        return self.flow.branch(
            status, functools.partial(self._run_all, parts[then:]), otherwise, state, line_number(clause)
        )

    def _case(self, value: str, items: list[Node], state: ShellState) -> ExitStatus:
        if not items:
            return True
        patterns = items[0].children_by_field_name("value")
        line = line_number(items[0])
        is_match: ExitStatus = False
        for pattern in patterns:
            is_match = either(is_match, matches(value, pattern, state))
        if is_match is not False and any(child.type in (";&", ";;&") for child in items[0].children):
            state.mark_unreliable(line, "falls through in a `case`")
        body = functools.partial(
            self._run_all, [child for child in items[0].named_children if child not in patterns]
        )
        return self.flow.branch(is_match, body, functools.partial(self._case, value, items[1:]), state, line)

    def _run_loop_body(self, node: Node, state: ShellState) -> ExitStatus:
        body = functools.partial(self._run, node.named_children[-1])
        return self.flow.run_until_jump("continue", body, state, line_number(node))

    def _for(self, node: Node, state: ShellState) -> ExitStatus:
        variable = node_text(node.child_by_field_name("variable"))
        line = line_number(node)
        has_words = any(child.type == "in" for child in node.children)
        words = self._words(node.children_by_field_name("value"), state) if has_words else state.arguments()
        if node.children[0].type == "for" and variable and not any(map(is_wide, words)):
            status: ExitStatus = True
            for word in words:
                state.assign(variable, [word], line)
                status = self._run_loop_body(node, state)
            return status
        header = node_text(node).removesuffix(node_text(node.named_children[-1]))
        cause = UnknownStatus(first_unknown("".join(words)) or COMPUTED) if variable else UnknownStatus()

        def run_iteration(state: ShellState) -> ExitStatus:
            if variable:
                state.variables[variable] = (
                    unknown(cause.cause, line if cause == UnknownStatus() else None),
                )
            else:
                forget_what_arithmetic_assigns(header, state, line)
            return self._run_loop_body(node, state)

        if not variable:
            forget_what_arithmetic_assigns(header, state, line)
        with self._mark_repeated(cause, line, restarts=False):
            self.flow.repeat(run_iteration, state, cause, line)
        return UnknownStatus()

    def _while(self, node: Node, state: ShellState) -> ExitStatus:
        line = line_number(node)
        is_until = node.children[0].type == "until"

        def test_condition(state: ShellState) -> ExitStatus:
            test_status = self._run_as_condition(node.named_children[:-1], state)
            return negate(test_status) if is_until else test_status

        def run_iteration(state: ShellState) -> ExitStatus:
            self._run_loop_body(node, state)
            return test_condition(state)

        status: ExitStatus = True
        before = None
        iterations = 0
        while (
            (test_status := test_condition(state)) is True
            and iterations < _MAX_EXACT_ITERATIONS
            and state != before
        ):
            before = state.copy()
            iterations += 1
            status = self._run_loop_body(node, state)
        if test_status is False:
            return status
        cause = test_status if isinstance(test_status, UnknownStatus) else UnknownStatus()
        with self._mark_repeated(cause, line, restarts=True):
            self.flow.repeat(run_iteration, state, cause, line)
        if state == before:  # The state no longer changes, so only a jump can end this loop.
            raise Unreachable
        return UnknownStatus()

    @contextmanager
    def _mark_repeated(self, cause: UnknownStatus, line: int, restarts: bool) -> Iterator[None]:
        """Mark the commands that are found within a `with` block as running an unknown number of times.

        With `restarts`, a command in the foreground is assumed to be a single server that is restarted.
        """
        start = len(self.found)
        count = unknown(cause.cause, line if cause == UnknownStatus() else None)
        try:
            yield
        finally:
            for index, process in enumerate(self.found[start:], start):
                if (
                    process.is_in_background
                    or not restarts
                    or {"-d", "--detach", "-itd", "-dit"} & set(process.words)
                ):
                    self.found[index] = replace(process, replicas=count)


def _has_a_list(node: Node) -> bool:
    body = node.child_by_field_name("body")
    return node.type == "list" or (body is not None and body.type == "list")
