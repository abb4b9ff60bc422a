"""Applies invariants to a case's observations, and describes the violations."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvconform.cases.case import Case
from kvconform.measuring.invariants import Invariant
from kvconform.measuring.observation import Observation

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Violation:
    """An observation that violates an invariant, with one message for each request or engine affected."""

    observed: Observation
    problems: list[str]

    def describe(self, case: Case) -> str:
        run = f"{self.observed.run_name}: " if self.observed.run_name else ""
        return f"{case.id}, {run}{format_problems(self.problems)}"


def format_problems(problems: Sequence[str]) -> str:
    """Join the first few problems, one on each line, and say how many more there are."""
    lines = list(problems[:_PROBLEMS_SHOWN])
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(problems) - _PROBLEMS_SHOWN:,} more")
    return "\n".join(lines)


def find_problems(observed: Observation, *invariants: Invariant) -> tuple[list[str], Exception | None]:
    """Apply the invariants to an observation, and return the violation messages and an error or None.

    The error says why a part of the observation that an invariant needs was not measured.
    """
    problems: list[str] = []
    reasons = []
    for invariant in invariants:
        try:
            problems.extend(invariant(observed))
        except Exception as error:
            if error not in observed.unmeasured.values():
                raise
            reasons.append(error)
    return problems, next(iter(reasons), None)


def first_violation(observations: Sequence[Observation], *invariants: Invariant) -> Violation | None:
    """Return the first observation that violates an invariant, or None if the invariants hold.

    If there is no violation, but the last run crashed or stalled, or no run measured enough, raise the error
    that says why the invariants could not be checked.
    """
    reasons = []
    for observed in observations:
        problems, reason = find_problems(observed, *invariants)
        if problems:
            return Violation(observed, problems)
        if not observed.fault or observed is observations[-1]:
            reasons.append(reason)
    if observations[-1].fault and reasons[-1]:
        raise reasons[-1]
    if reasons[0] and all(reasons):
        raise reasons[0]
    return None


def describe_violation(case: Case, observed: Observation, *invariants: Invariant) -> str | None:
    """Return a message that says how one observation violates the invariants, or None if they hold."""
    found = first_violation([observed], *invariants)
    return found.describe(case) if found else None
