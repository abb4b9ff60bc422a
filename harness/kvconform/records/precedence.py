"""Which of a failure, a block and a gap decides a verdict. One run and a comparison of two both ask here."""

from dataclasses import dataclass
from typing import Literal

Decision = Literal["fails", "open", "passes"]


@dataclass(frozen=True)
class Gaps:
    """What could not be measured, as far as it bears on the findings."""

    exist: bool
    doubted_cases: frozenset[str] = frozenset()
    """The cases whose measurements may be wrong because of a gap."""

    def could_explain(self, case: str, is_one_sided: bool = False) -> bool:
        """Return whether a gap may be all there is to a finding. A one-sided one lacks a measurement."""
        return self.exist and (is_one_sided or case in self.doubted_cases)


def decide(has_finding: bool, is_open: bool) -> Decision:
    """A failure or a block that no gap could explain decides. Otherwise any gap leaves the verdict open."""
    if has_finding:
        return "fails"
    return "open" if is_open else "passes"
