"""`ShellState`, which holds what is known of a shell's variables and options at one point of a script."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from kvconform.deployments.files.unknowns import (
    COMPUTED,
    ExternalVariables,
    hide_if_secret,
    is_wide,
    unknown,
    widen,
)

Values = tuple[str, ...]
"""The items of a shell variable. As in bash, each variable is an array, and an unset one is empty."""

# The positional arguments, the count of shifts and the working directory are stored as variables, so that
# they too become unknown where two branches differ.
ARGUMENTS = "@"
SHIFTED = "(shifted)"
FOLDER = "(folder)"


@dataclass(frozen=True)
class UnknownStatus:
    """An `UnknownStatus` is an exit status that cannot be determined by reading the script."""

    cause: str = COMPUTED
    """The variable whose value would determine the status, or `COMPUTED` if there is none."""


ExitStatus = bool | UnknownStatus
"""A command's exit status: True for success, False for failure, or unknown."""


def node_text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def line_number(node: Node) -> int:
    return node.start_point[0] + 1


@dataclass
class ShellState:
    """A `ShellState` is what is known of a shell's variables, functions and options at one point."""

    external: ExternalVariables
    variables: dict[str, Values] = field(default_factory=dict)
    """The values of the shell's variables. Any other variable has the value that the user gives it."""
    exported: set[str] = field(default_factory=set)
    readonly: set[str] = field(default_factory=set)
    arrays: set[str] = field(default_factory=set)
    untracked: set[str] = field(default_factory=set)
    """Variables whose type changes what is assigned to them, such as integers and associative arrays."""
    shadowed: dict[str, tuple[Values | None, bool]] | None = None
    """The outer value of each local variable and whether it was exported, or None outside a function."""
    outer_locals: set[str] = field(default_factory=set)
    """The local variables of the functions that called the current function."""
    functions: dict[str, Node | None] = field(default_factory=dict)
    """The body of each shell function, or None if its definition depends on an unknown condition."""
    options: set[str] = field(default_factory=set)
    refusal_reason: str | None = None
    """The reason why the commands from this point on cannot be read reliably, if there is one."""
    condition: int | None = None
    """The line number of an unknown condition that decides whether this point is reached."""

    def copy(self) -> "ShellState":
        self.external.budget.spend(len(self.variables) + len(self.exported))
        parts = {name: part.copy() for name, part in vars(self).items() if isinstance(part, dict | set)}
        return replace(self, **parts)  # type: ignore[arg-type]

    def assign(self, name: str, values: Sequence[str], line: int) -> None:
        if name in self.readonly:
            self.mark_unreliable(line, f"assigns to the readonly variable {name}")
        elif name in self.untracked:
            self.forget(name, line)
        else:
            self.variables[name] = tuple(hide_if_secret(name, value) for value in values)
        if "allexport" in self.options:
            self.exported.add(name)

    def forget(self, name: str, line: int | None) -> None:
        """Make a variable unknown. The user can still give its value."""
        self.variables[name] = (widen(self.external.value(name, line)),)

    def mark_unreliable(self, line: int, what_it_does: str, fix: str = "") -> None:
        """Record that a line does something that cannot be followed, so that later vLLM servers are refused.

        `what_it_does` completes "line N of the script". Only the first such line is kept.
        """
        reason = f"line {line} of the script {what_it_does}. That could change the vLLM server. {fix}"
        self.refusal_reason = self.refusal_reason or reason.strip()

    def make_local(self, name: str) -> None:
        """Make a variable local to the running function."""
        if self.shadowed is not None and name not in self.shadowed:
            self.shadowed[name] = self.variables.get(name), name in self.exported

    def values(self, name: str, may_be_unset: bool = False) -> Values:
        """Return the items of a variable or a positional argument.

        A variable that neither the script nor the user sets is unknown, or unset if `may_be_unset`.
        """
        if name in ("@", "*"):
            return self.arguments()
        if name == "#" or (name.isdecimal() and name != "0"):
            return self._positional_values(name, may_be_unset)
        if name in self.variables:
            return self.variables[name]
        value = self.external.if_set(name) if may_be_unset else self.external.value(name)
        return () if value is None else (value,)

    def arguments(self) -> Values:
        """Return $1, $2 and so on. At a script's top level, these are the values that the user gives."""
        if ARGUMENTS in self.variables:
            return self.variables[ARGUMENTS]
        (shifted,) = self.variables.get(SHIFTED, ("0",))
        if not shifted.isdecimal():
            return (shifted,)
        found: list[str] = []
        while (argument := self.external.if_set(str(int(shifted) + len(found) + 1))) is not None:
            found.append(argument)
        return tuple(found)

    def _positional_values(self, name: str, may_be_unset: bool) -> Values:
        arguments = self.arguments()
        if wide := next(filter(is_wide, arguments if name == "#" else arguments[: int(name)]), None):
            return (wide,)
        if name == "#":
            return (str(len(arguments)),)
        if int(name) <= len(arguments) or may_be_unset or ARGUMENTS in self.variables:
            return arguments[int(name) - 1 : int(name)]
        return (unknown(str(int(name) + int(self.variables.get(SHIFTED, ("0",))[0]))),)


def merge_states(states: Sequence[ShellState], cause: str, line: int) -> ShellState:
    """Return the state after any one of several branches, in which each value that differs is unknown.

    `cause` is the variable that decides which branch runs.
    """
    first, *others = states
    if not others:
        return first
    joint = first.copy()
    for other in others:
        differing = {name for name, _ in first.variables.items() ^ other.variables.items()}
        for name in differing | (first.exported ^ other.exported):
            if name in (ARGUMENTS, SHIFTED, FOLDER):
                joint.variables[name] = (widen(unknown(cause, line if cause == COMPUTED else None)),)
            elif name in first.external.given or cause == COMPUTED:
                joint.forget(name, line)
            else:
                joint.variables[name] = (widen(unknown(cause)),)
        joint.exported |= other.exported
        joint.readonly |= other.readonly
        joint.arrays |= other.arrays
        joint.untracked |= other.untracked
        joint.functions |= {name: None for name, _ in first.functions.items() ^ other.functions.items()}
        joint.refusal_reason = joint.refusal_reason or other.refusal_reason
        if ("allexport" in first.options) != (
            "allexport" in other.options
        ) or first.shadowed != other.shadowed:
            joint.mark_unreliable(
                line, "has a condition that decides whether later variables are exported or local"
            )
        # Take the cautious options: without errexit more commands run, and with pipefail less is known.
        joint.options = (joint.options | other.options) - ({"errexit"} - (joint.options & other.options))
    return joint
