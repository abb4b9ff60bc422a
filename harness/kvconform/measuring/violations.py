"""Applying invariants to a case's observations."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvconform.cases.case import Case
from kvconform.measuring.invariants import Invariant
from kvconform.measuring.observation import Observation

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Violation:
    """An observation that violates an invariant, with a message for each place at which it does."""

    observed: Observation
    problems: list[str]

    def describe(self, case: Case) -> str:
        run = f"{self.observed.run_name}: " if self.observed.run_name else ""
        return f"{case.id}, {run}{shortened(self.problems)}"


def shortened(problems: Sequence[str]) -> str:
    """Return the first few problems, one on each line."""
    more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more"] if len(problems) > _PROBLEMS_SHOWN else []
    return "\n".join([*problems[:_PROBLEMS_SHOWN], *more])


def problems_of(observed: Observation, *invariants: Invariant) -> tuple[list[str], Exception | None]:
    """Return the violations in what was measured, and the reason if the invariants needed more than that."""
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
    """Return the first observation that violates an invariant.

    Without a violation, this raises the reason why the invariants could not be checked: if the last run did
    not end, or if no run measured enough.
    """
    reasons = []
    for observed in observations:
        problems, reason = problems_of(observed, *invariants)
        if problems:
            return Violation(observed, problems)
        if not observed.fault or observed is observations[-1]:
            reasons.append(reason)
    if observations[-1].fault and reasons[-1]:
        raise reasons[-1]
    if reasons[0] and all(reasons):
        raise reasons[0]
    return None


def violation(case: Case, observed: Observation, *invariants: Invariant) -> str | None:
    """Describe how one observation violates the invariants, if it does."""
    found = first_violation([observed], *invariants)
    return found.describe(case) if found else None
