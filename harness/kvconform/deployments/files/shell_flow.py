"""Control flow for reading a shell script: where a condition is unknown, every path is followed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from kvconform.deployments.files.shell_state import ExitStatus, ShellState, UnknownStatus, merge_states
from kvconform.deployments.files.unknowns import COMPUTED

Jump = Literal["exit", "return", "break", "continue"]
Part = Callable[[ShellState], ExitStatus]
"""A piece of a script, as a function that updates the shell state and returns an exit status."""
End = tuple[ShellState, ExitStatus]
"""The shell state and the exit status at the end of one path through a script."""


class Unreachable(Exception):
    """`Unreachable` is raised when every path through a piece of a script has jumped elsewhere."""


@dataclass
class ControlFlow:
    """`ControlFlow` follows all possible paths through a script, and merges their states where they meet.

    A path that jumps is kept until the end of its loop, function or shell is reached.
    """

    _jumped: list[tuple[Jump, End]] = field(default_factory=list)

    def jump(self, kind: Jump, state: ShellState, status: ExitStatus) -> NoReturn:
        """Set the current path aside until its jump's target is reached, and raise Unreachable."""
        self._jumped.append((kind, (state.copy(), status)))
        raise Unreachable

    def run_until_jump(self, kind: Jump, part: Part, state: ShellState, line: int) -> ExitStatus:
        """Run a piece of a script, and merge in each path that left it by a jump of this kind."""
        start = len(self._jumped)
        condition = state.condition
        ends = self._run_to_end(part, state)
        ends += [end for jump, end in self._jumped[start:] if jump == kind]
        self._jumped[start:] = [(jump, end) for jump, end in self._jumped[start:] if jump != kind]
        return self._join(state, ends, UnknownStatus(), line, start, condition)

    def branch(
        self, status: ExitStatus, then: Part, otherwise: Part, state: ShellState, line: int
    ) -> ExitStatus:
        """Run `then` or `otherwise`, depending on an exit status, or both if the status is unknown."""
        if not isinstance(status, UnknownStatus):
            return then(state) if status else otherwise(state)
        start = len(self._jumped)
        ends = []
        for part in (then, otherwise):
            ends += self._run_to_end(part, _branch_state(state, line))
        return self._join(state, ends, status, line, start, state.condition)

    def chain(self, parts: Sequence[tuple[bool, Part]], state: ShellState, line: int) -> ExitStatus:
        """Run commands that are joined by && and ||, each paired with the exit status after which it runs."""
        start = len(self._jumped)
        condition = state.condition
        cause = UnknownStatus()
        ends: list[End] = [(state.copy(), True)]
        for wanted, part in parts:
            if not (reaching := [before for before, status in ends if status is wanted]):
                continue
            ends = [end for end in ends if end[1] is not wanted]
            for after, status in self._run_to_end(part, merge_states(reaching, cause.cause, line)):
                if isinstance(status, UnknownStatus):
                    cause = status if cause == UnknownStatus() else cause
                    ends += [(_branch_state(after, line), outcome) for outcome in (True, False)]
                else:
                    ends.append((after, status))
        return self._join(state, ends, cause, line, start, condition)

    def repeat(self, part: Part, state: ShellState, cause: UnknownStatus, line: int) -> None:
        """Model a loop of unknown length, by running its body until nothing more becomes unknown."""
        before = None
        while state != before:
            before = state.copy()
            self.branch(cause, part, lambda _: True, state, line)

    @staticmethod
    def _run_to_end(part: Part, state: ShellState) -> list[End]:
        """Run a piece of a script and return its end, or nothing if every path jumped out of it."""
        try:
            return [(state, part(state))]
        except Unreachable:
            return []

    def _join(
        self,
        state: ShellState,
        ends: list[End],
        cause: UnknownStatus,
        line: int,
        start: int,
        condition: int | None,
    ) -> ExitStatus:
        """Set `state` to what holds at the end of all these paths, and return their common exit status.

        `start` is the number of jumps that were already pending before these paths began.
        """
        if not ends:
            raise Unreachable
        joint = merge_states([end_state for end_state, _ in ends], cause.cause, line)
        # A path that exits is assumed to be a guard clause, which does not trigger in the real deployment.
        has_pending_jumps = any(jump != "exit" for jump, _ in self._jumped[start:])
        joint.condition = (condition or line) if has_pending_jumps else condition
        vars(state).update(vars(joint))
        statuses = {status for _, status in ends}
        if len(statuses) == 1:
            return statuses.pop()
        return UnknownStatus(cause.cause if len(ends) == 2 else COMPUTED)


def _branch_state(state: ShellState, line: int) -> ShellState:
    """Return a copy of the shell state for a branch that depends on the condition at `line`."""
    branch = state.copy()
    branch.condition = line
    return branch
