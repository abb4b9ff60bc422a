"""The search for the fewest changed settings whose old values bring a case's hits back."""

from collections.abc import Callable, Iterator, Sequence

from kvconform.records.causes import ChangedSetting, Rerun

Settings = tuple[ChangedSetting, ...]


def helpful_reruns(
    changed: Sequence[ChangedSetting],
    known: Sequence[Settings],
    excess_percent: float,
    rerun: Callable[[Settings], Rerun | None],
) -> Iterator[Rerun]:
    """Undo sets of changed settings, and yield each rerun that helps, until no other set can be better.

    The caller may stop at any point. `known` has the sets that helped other cases, which are tried first.
    `excess_percent` is the excess cost with nothing undone. `rerun` returns None if vLLM cannot run with a
    set, as when a setting has no flag.
    """
    results: dict[Settings, Rerun | None] = {}

    def cost(settings: Settings) -> float:
        result = results[settings]
        return max(result.excess_percent, 0) if result else float("inf")

    def attempt(settings: Settings) -> Iterator[Rerun]:
        if settings not in results:
            results[settings] = result = rerun(settings)
            if result and result.excess_percent < excess_percent:
                yield result

    options = {setting.option: setting for setting in changed}
    likely = [
        tuple(options[setting.option] for setting in group if setting.option in options) for group in known
    ]
    for settings in [*filter(None, likely), *((setting,) for setting in changed)]:
        yield from attempt(settings)
        if not cost(settings):
            break
    else:
        # A setting that does nothing alone may still be needed together with others. A setting that raises
        # the cost could hide their effect, so it is left out at first.
        for max_cost in (excess_percent, float("inf")):
            settings = tuple(
                setting for setting in changed if results[(setting,)] and cost((setting,)) <= max_cost
            )
            if settings:
                yield from attempt(settings)
        helping = tuple(setting for setting in changed if cost((setting,)) < excess_percent)
        if helping:
            yield from attempt(helping)
    best = min(results, key=lambda settings: (cost(settings), len(settings)), default=())
    if not (best and cost(best) < excess_percent):
        return
    # Drop each setting that the best set does not need.
    for setting in best:
        if fewer := tuple(other for other in best if other != setting):
            yield from attempt(fewer)
            if cost(fewer) <= cost(best):
                best = fewer


def best_of(reruns: Sequence[Rerun]) -> Rerun | None:
    """Return the rerun with the least excess cost. In a tie, the one with the fewest settings wins."""
    return min(reruns, key=lambda rerun: (max(rerun.excess_percent, 0), len(rerun.settings)), default=None)
