"""The fewest changed settings whose old values bring a case's hits back. Only reruns decide."""

from collections.abc import Callable, Iterator, Sequence

from kvconform.records.causes import ChangedSetting, Rerun

Settings = tuple[ChangedSetting, ...]


def trials(
    changed: Sequence[ChangedSetting],
    known: Sequence[Settings],
    percent: float,
    rerun: Callable[[Settings], Rerun | None],
) -> Iterator[Rerun]:
    """Each rerun that helps, until no other can be better. The caller may stop at any point.

    `known` helped other cases. `percent` is the harm with nothing undone. `rerun` gives None where vLLM does
    not run so, as for a setting that has no flag.
    """
    results: dict[Settings, Rerun | None] = {}

    def cost(settings: Settings) -> float:
        result = results[settings]
        return max(result.harm, 0) if result else float("inf")

    def attempt(settings: Settings) -> Iterator[Rerun]:
        if settings not in results:
            results[settings] = result = rerun(settings)
            if result and result.harm < percent:
                yield result

    options = {setting.option: setting for setting in changed}
    likely = [tuple(options[one.option] for one in group if one.option in options) for group in known]
    for settings in [*filter(None, likely), *((setting,) for setting in changed)]:
        yield from attempt(settings)
        if not cost(settings):
            break
    else:
        # One that does nothing alone may still be needed. But one that does harm would hide the others.
        for most in (percent, float("inf")):
            settings = tuple(one for one in changed if results[(one,)] and cost((one,)) <= most)
            if settings:
                yield from attempt(settings)
        helping = tuple(one for one in changed if cost((one,)) < percent)
        yield from attempt(helping) if helping else ()
    best = min(results, key=lambda settings: (cost(settings), len(settings)), default=())
    for setting in best if best and cost(best) < percent else ():
        if fewer := tuple(one for one in best if one != setting):
            yield from attempt(fewer)
            best = fewer if cost(fewer) <= cost(best) else best


def best_of(reruns: Sequence[Rerun]) -> Rerun | None:
    return min(reruns, key=lambda one: (max(one.harm, 0), len(one.settings)), default=None)
