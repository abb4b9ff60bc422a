"""What is known of a shell at one point of a script."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from kvconform.deployments.files.unknowns import (
    COMPUTED,
    ExternalVariables,
    is_wide,
    unknown,
    unless_secret,
    widened,
)

Values = tuple[str, ...]
"""Each variable is an array, as in bash. One that is unset has no items."""

# These are kept among the variables, so that they too become unknown where two branches differ.
ARGUMENTS, SHIFTED, FOLDER = "@", "(shifted)", "(folder)"


@dataclass(frozen=True)
class UnknownStatus:
    """An exit status that the script alone does not settle."""

    cause: str = COMPUTED
    """The variable that would settle it, if one would."""


Truth = bool | UnknownStatus


def source(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


@dataclass
class ShellState:
    outside: ExternalVariables
    variables: dict[str, Values] = field(default_factory=dict)
    """One that is not here has whatever value the user gives it."""
    exported: set[str] = field(default_factory=set)
    readonly: set[str] = field(default_factory=set)
    arrays: set[str] = field(default_factory=set)
    untracked: set[str] = field(default_factory=set)
    """Variables whose type changes what is assigned to them, such as integers and associative arrays."""
    hidden: dict[str, tuple[Values | None, bool]] | None = None
    """In a function, the outer value of each local variable, and whether that was exported."""
    outer_locals: set[str] = field(default_factory=set)
    """The local variables of the functions that called it."""
    functions: dict[str, Node | None] = field(default_factory=dict)
    """None for one whose definition depends on a condition."""
    options: set[str] = field(default_factory=set)
    doubt: str | None = None
    """Why no command from here on can be trusted."""
    condition: int | None = None
    """The line of a condition that decides whether this point is reached."""

    def copy(self) -> "ShellState":
        self.outside.budget.spend(len(self.variables) + len(self.exported))
        parts = {name: part.copy() for name, part in vars(self).items() if isinstance(part, dict | set)}
        return replace(self, **parts)  # type: ignore[arg-type]

    def assign(self, name: str, values: Sequence[str], line: int) -> None:
        if name in self.readonly:
            self.distrust(line, f"assigns to the readonly variable {name}")
        elif name in self.untracked:
            self.forget(name, line)
        else:
            self.variables[name] = tuple(unless_secret(name, value) for value in values)
        if "allexport" in self.options:
            self.exported.add(name)

    def forget(self, name: str, line: int | None) -> None:
        """Make a variable unknown. The user can still give its value."""
        self.variables[name] = (widened(self.outside.value(name, line)),)

    def distrust(self, line: int, what_it_does: str, fix: str = "") -> None:
        reason = f"line {line} of the script {what_it_does}, which could change the vLLM server. {fix}"
        self.doubt = self.doubt or reason.strip()

    def hide(self, name: str) -> None:
        """Make a variable local to the running function."""
        if self.hidden is not None and name not in self.hidden:
            self.hidden[name] = self.variables.get(name), name in self.exported

    def values(self, name: str, may_be_unset: bool = False) -> Values:
        if name in ("@", "*"):
            return self.arguments()
        if name == "#" or (name.isdecimal() and name != "0"):
            return self._from_the_arguments(name, may_be_unset)
        if name in self.variables:
            return self.variables[name]
        value = self.outside.if_set(name) if may_be_unset else self.outside.value(name)
        return () if value is None else (value,)

    def arguments(self) -> Values:
        """Return $1, $2 and so on. A script's own are those that the user gives."""
        if ARGUMENTS in self.variables:
            return self.variables[ARGUMENTS]
        (shifted,) = self.variables.get(SHIFTED, ("0",))
        if not shifted.isdecimal():
            return (shifted,)
        found: list[str] = []
        while (argument := self.outside.if_set(str(int(shifted) + len(found) + 1))) is not None:
            found.append(argument)
        return tuple(found)

    def _from_the_arguments(self, name: str, may_be_unset: bool) -> Values:
        arguments = self.arguments()
        if wide := next(filter(is_wide, arguments if name == "#" else arguments[: int(name)]), None):
            return (wide,)
        if name == "#":
            return (str(len(arguments)),)
        if int(name) <= len(arguments) or may_be_unset or ARGUMENTS in self.variables:
            return arguments[int(name) - 1 : int(name)]
        return (unknown(str(int(name) + int(self.variables.get(SHIFTED, ("0",))[0]))),)


def merged(scopes: Sequence[ShellState], cause: str, line: int) -> ShellState:
    """Return what holds after any one of several branches. `cause` is the variable that decides which."""
    first, *others = scopes
    if not others:
        return first
    joint = first.copy()
    for other in others:
        differing = {name for name, _ in first.variables.items() ^ other.variables.items()}
        for name in differing | (first.exported ^ other.exported):
            if name in (ARGUMENTS, SHIFTED, FOLDER):
                joint.variables[name] = (widened(unknown(cause, line if cause == COMPUTED else None)),)
            elif name in first.outside.given or cause == COMPUTED:
                joint.forget(name, line)
            else:
                joint.variables[name] = (widened(unknown(cause)),)
        joint.exported |= other.exported
        joint.readonly |= other.readonly
        joint.arrays |= other.arrays
        joint.untracked |= other.untracked
        joint.functions |= {name: None for name, _ in first.functions.items() ^ other.functions.items()}
        joint.doubt = joint.doubt or other.doubt
        if ("allexport" in first.options) != ("allexport" in other.options) or first.hidden != other.hidden:
            joint.distrust(line, "has a condition that decides how later variables are kept")
        # Without errexit more of the script runs, and with pipefail fewer statuses are settled.
        joint.options = (joint.options | other.options) - ({"errexit"} - (joint.options & other.options))
    return joint
