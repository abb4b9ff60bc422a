"""Following every way through a script at once, where a condition does not settle which one is taken."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from kvconform.deployments.files.shell_state import ShellState, Truth, UnknownStatus, merged
from kvconform.deployments.files.unknowns import COMPUTED

Jump = Literal["exit", "return", "break", "continue"]
Part = Callable[[ShellState], Truth]
"""A part of a script. It changes the scope that it is given, and returns its exit status."""
End = tuple[ShellState, Truth]


class Unreachable(Exception):
    """Every way through a part of the script has jumped elsewhere."""


@dataclass
class ControlFlow:
    """The ways that have jumped, and are waiting at the end of their loop, function or shell."""

    _jumped: list[tuple[Jump, End]] = field(default_factory=list)

    def jump(self, kind: Jump, scope: ShellState, status: Truth) -> NoReturn:
        self._jumped.append((kind, (scope.copy(), status)))
        raise Unreachable

    def up_to(self, kind: Jump, part: Part, scope: ShellState, line: int) -> Truth:
        """Run a part, and go on after it also with each way that left it by this kind of jump."""
        start, condition = len(self._jumped), scope.condition
        ends = self._ends_of(part, scope)
        ends += [end for jump, end in self._jumped[start:] if jump == kind]
        self._jumped[start:] = [one for one in self._jumped[start:] if one[0] != kind]
        return self._join(scope, ends, UnknownStatus(), line, start, condition)

    def branch(self, truth: Truth, then: Part, otherwise: Part, scope: ShellState, line: int) -> Truth:
        if not isinstance(truth, UnknownStatus):
            return (then if truth else otherwise)(scope)
        start, ends = len(self._jumped), []
        for part in (then, otherwise):
            ends += self._ends_of(part, _under_a_condition(scope, line))
        return self._join(scope, ends, truth, line, start, scope.condition)

    def chain(self, parts: Sequence[tuple[bool, Part]], scope: ShellState, line: int) -> Truth:
        """Run parts that && and || join. Each runs if the status so far is the one that it is paired with."""
        start, condition, cause = len(self._jumped), scope.condition, UnknownStatus()
        ends: list[End] = [(scope.copy(), True)]
        for wanted, part in parts:
            if not (reaching := [one for one, status in ends if status is wanted]):
                continue
            ends = [end for end in ends if end[1] is not wanted]
            for after, status in self._ends_of(part, merged(reaching, cause.cause, line)):
                if isinstance(status, UnknownStatus):
                    cause = status if cause == UnknownStatus() else cause
                    ends += [(_under_a_condition(after, line), one) for one in (True, False)]
                else:
                    ends.append((after, status))
        return self._join(scope, ends, cause, line, start, condition)

    def repeat(self, part: Part, scope: ShellState, cause: UnknownStatus, line: int) -> None:
        """Run a part any number of times, by running it until nothing more becomes unknown."""
        before = None
        while scope != before:
            before = scope.copy()
            self.branch(cause, part, lambda _: True, scope, line)

    @staticmethod
    def _ends_of(part: Part, scope: ShellState) -> list[End]:
        try:
            return [(scope, part(scope))]
        except Unreachable:
            return []

    def _join(
        self,
        scope: ShellState,
        ends: list[End],
        cause: UnknownStatus,
        line: int,
        start: int,
        condition: int | None,
    ) -> Truth:
        """Make `scope` what holds at all these ends. `start` counts the jumps from before the part."""
        if not ends:
            raise Unreachable
        joint = merged([one for one, _ in ends], cause.cause, line)
        # A way that exits is taken to be a guard, which the script passes where it starts its server.
        has_waiting_ways = any(jump != "exit" for jump, _ in self._jumped[start:])
        joint.condition = (condition or line) if has_waiting_ways else condition
        vars(scope).update(vars(joint))
        statuses = {status for _, status in ends}
        return (
            statuses.pop()
            if len(statuses) == 1
            else UnknownStatus(cause.cause if len(ends) == 2 else COMPUTED)
        )


def _under_a_condition(scope: ShellState, line: int) -> ShellState:
    branch = scope.copy()
    branch.condition = line
    return branch
