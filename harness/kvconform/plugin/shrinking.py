"""Shrinking failures, within the run's budget of time."""

import time
from pathlib import Path

from kvconform.cases.case import Case
from kvconform.errors import EngineError, InputError
from kvconform.plugin.servers import Servers
from kvconform.plugin.suite import Suite
from kvconform.targets.shrink import Shrinker, why_not_shrinkable, write_case
from kvconform.targets.target import Target


class ShrinkBudget:
    def __init__(self, suite: Suite, servers: Servers) -> None:
        self._suite, self._servers = suite, servers
        self._seconds_left: float = suite.options.shrink_budget

    def shrink(self, case: Case, target: Target, assumed_rules: str | None) -> str:
        """Write the smallest case that shows the difference, and say where."""
        suite = self._suite
        if not suite.options.shrink_budget:
            return ""
        if reason := why_not_shrinkable(case):
            return f"Not shrunk: {reason}."
        deadline = time.monotonic() + self._seconds_left
        shrinker = Shrinker(case, suite.tokenizer(case.profile), assumed_rules, deadline)
        try:
            shrunk = shrinker.shrink(
                suite.workload(case).trace.in_blocks(),
                target,
                self._servers.start if target.is_ours else None,
            )
            if shrunk is None:
                if time.monotonic() >= deadline:
                    return "Not shrunk: --shrink-budget is spent."
                return "Not shrunk: a second run did not differ."
            description = f"The last request's hit on {target.name} differs from the estimate."
            path = write_case(suite.path(suite.options.artifacts), shrunk, case, description, assumed_rules)
        except (EngineError, InputError) as error:  # the difference in hits is the finding, and must be told
            return f"Not shrunk: {str(error).splitlines()[0]}"
        finally:
            self._seconds_left = deadline - time.monotonic()
        shown = Path(suite.options.artifacts, path.name)
        return f"Smallest case that shows it ({len(shrunk.trace)} requests): {shown}"
