"""The search for the changes that save the most prefill, each alone and then together."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from kvconform.estimates.miss_causes import MissCause
from kvconform.records.explanation import Change, Fix, Outcome

Changes = tuple[Change, ...]
# A cause is large from this share of the missed tokens on, and a change helps from this share of prefill on.
_LARGE_SHARE, _HELPFUL_SHARE = 0.03, 0.01
_MAX_CHANGES_TOGETHER = 3


@dataclass(frozen=True)
class Trial:
    """A run of the traffic: its totals, and its missed tokens by cause."""

    outcome: Outcome
    missed: Mapping[MissCause, int]


@dataclass(frozen=True)
class Untried:
    """The reason why a rerun gave no result that could be recommended."""

    reason: str


Rerunner = Callable[[list[Changes]], Iterable[Trial | Untried]]


def find_fixes(
    baseline: Trial, changes_for: Callable[[MissCause], list[Change]], rerun: Rerunner
) -> tuple[list[Fix], list[str]]:
    """Return the fixes that help with the best first and then their best combination, and notes on the rest.

    The combination grows from the best change. Each step tries what is left for the causes that are then
    large, which includes those that an earlier cause was hiding.
    """
    results: dict[Changes, Trial | Untried] = {(): baseline}

    def trial_of(changes: Changes) -> Trial:
        result = results[changes]
        assert isinstance(result, Trial)
        return result

    def helpful_additions(chosen: Changes, options: list[Change]) -> list[Changes]:
        extended = [(*chosen, change) for change in options]
        results.update(zip(extended, rerun(extended), strict=True))
        limit = (1 - _HELPFUL_SHARE) * trial_of(chosen).outcome.prefill_tokens
        prefills = {
            one: trial_of(one).outcome.prefill_tokens for one in extended if isinstance(results[one], Trial)
        }
        return sorted((one for one in prefills if prefills[one] <= limit), key=prefills.__getitem__)

    singles = helpful_additions((), _options(baseline, (), changes_for))
    best = singles[0] if singles else ()
    while best and len(best) < _MAX_CHANGES_TOGETHER:
        options = [
            change
            for change in _options(trial_of(best), best, changes_for)
            if not isinstance(results.get((change,)), Untried)
        ]
        if not (better := helpful_additions(best, options)):
            break
        best = better[0]
    fixes = [
        Fix(changes, trial_of(changes).outcome) for changes in dict.fromkeys([*singles, best]) if changes
    ]
    return fixes, _notes(results, singles)


def _options(trial: Trial, chosen: Changes, changes_for: Callable[[MissCause], list[Change]]) -> list[Change]:
    """Return the changes for a trial's large causes, the largest first, but none to a setting in `chosen`."""
    least = max(_LARGE_SHARE * sum(trial.missed.values()), 1)
    large = sorted(
        (cause for cause, tokens in trial.missed.items() if tokens >= least), key=trial.missed.__getitem__
    )
    taken = [change.setting and change.setting[0] for change in chosen]
    options = dict.fromkeys(change for cause in reversed(large) for change in changes_for(cause))
    return [change for change in options if (change.setting and change.setting[0]) not in taken]


def _notes(results: Mapping[Changes, Trial | Untried], helpful: list[Changes]) -> list[str]:
    """Say what became of each change that is not among the fixes."""
    by_reason: dict[str, list[str]] = {}
    for changes, result in results.items():
        if isinstance(result, Untried):
            reason = f"Not proven, because {result.reason}"
        elif len(changes) == 1 and changes not in helpful:
            reason = f"Tried, and saved less than {_HELPFUL_SHARE:.0%} of the prefill"
        else:
            continue
        together = " together with the best fix" if changes[1:] else ""
        by_reason.setdefault(reason, []).append(f"{changes[-1].text}{together}")
    return [f"{reason}: {'; '.join(dict.fromkeys(texts))}." for reason, texts in by_reason.items()]
