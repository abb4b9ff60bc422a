"""The coverage of a comparison: which cases decide its verdict, and what they left untested."""

from collections.abc import Iterable, Iterator, Mapping

from kvconform.layout import connector_name
from kvconform.records.cost import Cost
from kvconform.records.record import CaseRecord, RunRecord

_MIN_HIT_RATE = 0.01  # Losing a smaller hit rate would not reach the default limit.


def has_reuse(cost: Cost) -> bool:
    """Return whether either side's hit rate is high enough for a loss of hits to show."""
    return max(cost.old.rate, cost.new.rate) >= _MIN_HIT_RATE


def deciding_cases(new: RunRecord, costs: Mapping[str, Cost]) -> list[str]:
    """Return the cases whose cost can block. Advisory cases do so only if no other case can show a loss."""
    binding = [name for name in costs if not new.case(name).is_advisory]
    can_decide = any(new.case(name).own or has_reuse(costs[name]) for name in binding)
    return binding if can_decide else list(costs)


def main_cases(new: RunRecord, deciding: Iterable[str]) -> list[str]:
    """Return the cases that the verdict is about: those with the user's traffic, or else all that decide."""
    return [name for name in deciding if new.case(name).own] or list(deciding)


def not_exercised(cases: list[CaseRecord]) -> Iterator[str]:
    """Describe each part of the cache that none of the cases used. `cases` has both sides of each case."""
    if cases and not any(map(_may_have_evicted, cases)):
        yield "the GPU's cache never filled, so nothing was evicted"
    runs = [run for case in cases if case.load for run in case.load.runs]
    if runs and not any(run.preemptions for run in runs):
        yield "no request was preempted"
    served: dict[str, bool] = {}
    for case in cases:
        if case.layout and case.layout.tiers and (has_served := _has_connector_hits(case)) is not None:
            name = connector_name(case.layout.tiers[0].kind)
            served[name] = served.get(name, False) or has_served
    yield from (f"{name} served no tokens" for name, has_served in served.items() if not has_served)


def _may_have_evicted(case: CaseRecord) -> bool:
    if case.load:
        return any(run.has_filled_a_cache is not False for run in case.load.runs)
    if not (case.layout and case.layout.num_blocks and case.dataset and case.hits):
        return True
    # A record lacks the outputs of a sequential case, so half of the cache is set aside for them.
    written = (case.dataset.prompt_tokens - sum(case.hits.observed)) * len(case.layout.groups)
    return 2 * written > case.layout.usable_tokens


def _has_connector_hits(case: CaseRecord) -> bool | None:
    """Return whether a case's KV connector supplied any tokens, or None if the record does not say."""
    if case.load:
        pulled = any(run.decode_pool and run.decode_pool.pulled_tokens for run in case.load.runs)
        return pulled or any(run.tier_hit_tokens for run in case.load.runs)
    return any(case.external_hits.observed) if case.external_hits else None


def uncovered_parts(*records: RunRecord) -> list[str]:
    """Return the parts of the user's deployment that kvconform could not run."""
    cases = (case for record in records for case in record.cases.values())
    return list(
        dict.fromkeys(part for case in cases if case.deployment for part in case.deployment.uncovered)
    )


def uncovered_changes(old: RunRecord, new: RunRecord, cases: Iterable[str]) -> list[str]:
    """Return the settings that differ between the sides, but that every one of these cases overrides."""
    overridden, applied = set(), set()
    for name in cases:
        before, after = old.case(name).deployment, new.case(name).deployment
        if not (before and after) or before.stated is None or after.stated is None:
            continue
        names = before.stated.keys() | after.stated.keys()
        differing = {setting for setting in names if before.stated.get(setting) != after.stated.get(setting)}
        overridden |= differing & {*before.overridden, *after.overridden}
        applied |= differing - {*before.overridden, *after.overridden}
    return sorted(overridden - applied - set(uncovered_parts(old, new)))
