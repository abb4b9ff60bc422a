"""Shrinking a failure, within the run's budget of time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.cases.case import Case, EngineSettings
from kvconform.engines.engine import Engine
from kvconform.engines.pool import Starter
from kvconform.engines.shrink import Shrinker, write_case
from kvconform.errors import EngineError, InputError
from kvconform.models.tokenizer import Tokenizer
from kvconform.plugin.suite import Suite
from kvconform.traces.trace import Trace


@pytest.fixture(scope="session")
def shrink_seconds(suite: Suite) -> list[float]:
    """What is left of the budget, in a list so that checks can spend it."""
    return [suite.options.shrink_budget]


@pytest.fixture
def shrink(
    request: pytest.FixtureRequest,
    case: Case,
    trace: Trace,
    engine: Engine,
    tokenizer: Tokenizer,
    assumed_rules: str | None,
    suite: Suite,
    start_engine: Starter,
    shrink_seconds: list[float],
) -> Callable[[], str | None]:
    """Called on a failure: writes the smallest case that it can find, and says where."""

    @contextmanager
    def start_with(settings: EngineSettings) -> Iterator[Engine]:
        with start_engine(replace(suite.server_for(case), engine=settings)) as ready:
            yield ready()

    def smallest() -> str | None:
        if not suite.options.shrink_budget or request.node.get_closest_marker("xfail"):
            return None
        deadline = time.monotonic() + shrink_seconds[0]
        try:
            shrunk = Shrinker(case, tokenizer, assumed_rules, deadline).shrink(
                trace, engine, start_with if engine.ours else None
            )
        except (
            EngineError,
            InputError,
        ) as error:  # the difference in hits is the finding, and must still be told
            return f"Not shrunk: {str(error).splitlines()[0]}"
        finally:
            shrink_seconds[0] = deadline - time.monotonic()
        if shrunk is None:
            return "Not shrunk: " + (
                "--shrink-budget is spent." if shrink_seconds[0] <= 0 else "a second run did not differ."
            )
        path = write_case(suite.path(suite.options.artifacts), shrunk, case, engine.name, assumed_rules)
        shown = Path(suite.options.artifacts, path.name)
        return f"Smallest case that shows it ({len(shrunk.trace)} requests): {shown}"

    return smallest
