"""The rule for whether a failure or a gap in the measurements decides a verdict.

The verdict on one run and the verdict on a comparison both follow this rule.
"""

from dataclasses import dataclass
from typing import Literal

Decision = Literal["fails", "open", "passes"]


@dataclass(frozen=True)
class Gaps:
    """A summary of what a run failed to measure, with the cases that this puts in doubt."""

    exist: bool
    doubted_cases: frozenset[str] = frozenset()
    """The cases whose measurements may be wrong because of a gap."""

    def could_explain(self, case: str, is_one_sided: bool = False) -> bool:
        """Return whether a gap could explain a failure or a change in a case.

        A one-sided change is a result that only one run has, which any gap could explain.
        """
        return self.exist and (is_one_sided or case in self.doubted_cases)


def decide(has_finding: bool, is_open: bool) -> Decision:
    """Return "fails" if there is a finding, or else "open" if there is a gap, or else "passes".

    A finding is a failed check or a blocking change that no gap could explain.
    """
    if has_finding:
        return "fails"
    return "open" if is_open else "passes"
