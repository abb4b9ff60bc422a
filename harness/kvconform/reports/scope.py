"""The lines of a verdict that say which deployment and traffic were tested, and what was not."""

from collections.abc import Iterator

from kvconform.records.compare import Comparison
from kvconform.records.coverage import not_exercised, uncovered_changes, uncovered_parts
from kvconform.records.record import CaseRecord, RunRecord
from kvconform.reports.names import join_with_and, join_with_braces
from kvconform.support.wording import count_text


def side_names(comparison: Comparison) -> tuple[str, str]:
    """Name the old and the new side, for a sentence that has both."""
    old, new = comparison.old.engine_name, comparison.new.engine_name
    if old == new:
        return "the old one", f"the new deployment of {new}"
    if " with " in old + new:
        return old, new
    return old.removeprefix("vLLM "), new


def only_blocking_end(comparison: Comparison) -> str | None:
    """Return the end of a guessed cache size at which the user's traffic blocks, if the other end passes."""
    ends = {
        name: user_load.guess_end for name in comparison.costs if (user_load := comparison.new.case(name).own)
    }
    blocking = {end for name, end in ends.items() if name in comparison.costly_cases}
    return blocking.pop() if len(blocking) == 1 and len(set(ends.values()) - {None}) == 2 else None


def uncovered_lines(*records: RunRecord) -> list[str]:
    """Return a line that names the parts of the user's deployment that were not run, if there are any."""
    parts = uncovered_parts(*records)
    if not parts:
        return []
    return [f"Not covered: {'; '.join(parts)}. kvconform ran without {'it' if len(parts) == 1 else 'them'}."]


def scope_lines(comparison: Comparison) -> Iterator[str]:
    sides = comparison.old, comparison.new
    old, new = ([case for _, case in sorted(side.cases.items(), reverse=True) if case.own] for side in sides)
    old_deployments, new_deployments = _tested(old), _tested(new or old)
    yield from (f"Tested: {text}." for text in new_deployments)
    yield from (
        f"The old side: {text}."
        for text in old_deployments
        if text not in new_deployments and _is_other_hardware(old, new)
    )
    yield from _changed_flags(comparison)
    yield from dict.fromkeys(f"Traffic: {_traffic(case)}." for case in new or old if case.load)
    yield from _about_a_guess(comparison)
    main = comparison.main_cases
    if unused := list(not_exercised([side.case(name) for name in main for side in sides])):
        yield f"Not exercised: {'; '.join(unused)}."
    yield from uncovered_lines(*sides)
    if names := uncovered_changes(*sides, comparison.deciding_cases):
        yield (
            f"Not covered: the sides differ in {join_with_and(names)}, which kvconform or the case "
            "overrides. The numbers do not show the full effect of that."
        )
    if any(comparison.new.case(name).is_advisory for name in comparison.deciding_cases):
        yield "Only the advisory cases could show a loss of hits, so their cost decides the verdict."


def _about_a_guess(comparison: Comparison) -> Iterator[str]:
    """Say whether the verdict depends on a guessed cache size."""
    ends = {
        user_load.guess_end for name in comparison.costs if (user_load := comparison.new.case(name).own)
    } - {None}
    if end := only_blocking_end(comparison):
        yield (
            f"The verdict depends on the cache's size: it blocks only at the {end} end of a guess. "
            "Give `init` a --startup-log, which has the real size."
        )
    elif len(ends) == 2 and comparison.verdict != "INCONCLUSIVE":
        yield "The cache's size is a guess, and the verdict on this traffic is the same at both of its ends."


def _changed_flags(comparison: Comparison) -> Iterator[str]:
    """Yield how the flags and variables of the main cases differ between the sides."""
    cases: dict[str, list[str]] = {}
    for name in comparison.main_cases or sorted(comparison.new.cases):
        if changes := _changes(comparison.old.case(name), comparison.new.case(name)):
            cases.setdefault(changes, []).append(name)
    for changes, names in cases.items():
        yield f"Changed{f' in {join_with_braces(names)}' if len(cases) > 1 else ''}: {changes}."


def _is_other_hardware(old: list[CaseRecord], new: list[CaseRecord]) -> bool:
    """Return whether the sides differ in their GPUs, replicas or other settings of the user's load.

    Cache capacities are not compared, because a change of block size alone moves them by a few tokens.
    """
    old_setups, new_setups = (
        {(case.own, case.load and case.load.settings) for case in side} for side in (old, new)
    )
    return bool(new) and old_setups != new_setups


def _tested(cases: list[CaseRecord]) -> list[str]:
    """Describe each deployment that was tested. Both ends of a guessed cache size share a description."""
    groups: dict[tuple[str, str], list[CaseRecord]] = {}
    for case in cases:
        if case.own and case.layout:
            origin = "a guess" if case.own.guess_end else case.own.cache_origin or "kvconform's default"
            groups.setdefault((_engines(case), origin), []).append(case)
    descriptions = []
    for (engines, origin), group in groups.items():
        sizes = " to ".join(dict.fromkeys(map(_cache, group)))
        first = group[0]
        owner = "rank" if first.layout and first.layout.ranks > 1 else "replica"
        connector = f", and {first.own.tier}" if first.own and first.own.tier else ""
        descriptions.append(f"{engines}, {sizes} tokens of cache per {owner} ({origin}){connector}")
    return descriptions


def _engines(case: CaseRecord) -> str:
    """Describe a case's model and hardware, as in "Qwen3-30B-A3B, 1 replica of 2 H100s"."""
    assert case.own
    assert case.layout
    user_load, load = case.own, case.load
    replicas = load.settings.replicas if load else 1
    text = f"{user_load.model}, {count_text(replicas, 'replica')}"
    if load and replicas > 1:
        text += f" ({load.settings.routing or 'round_robin'})"
    gpu, prefill_replicas = (
        (case.layout.hardware or "GPU").upper(),
        load.settings.prefill_replicas if load else 0,
    )
    prefill = f", and {prefill_replicas} for prefill" if prefill_replicas else ""
    if load and load.gpus != (replicas + prefill_replicas) * case.layout.ranks * user_load.tp:
        # There are pipeline stages, or pools of different sizes.
        text += f"{prefill}, on {count_text(load.gpus, 'GPU')} in all"
    else:
        ranks = f" of {case.layout.ranks} ranks" if case.layout.ranks > 1 else ""
        text += f"{ranks} of {count_text(user_load.tp, gpu)}{prefill}"
    if load and load.settings.shared_tier:
        text += ", one tier for all"
    if user_load.kv_type != "auto":
        text += f", {user_load.kv_type} KV"
    return text


def _cache(case: CaseRecord) -> str:
    assert case.layout
    return f"{case.layout.capacity_tokens or case.layout.usable_tokens:,}"


def _changes(old: CaseRecord, new: CaseRecord) -> str:
    """Describe the flags and environment variables that only one side has. Return "" if there are none."""
    if not (old.deployment and new.deployment):
        return ""
    old_words, new_words = (
        [*served.flags, *(f"{name}={value}" for name, value in served.env.items())]
        for served in (old.deployment, new.deployment)
    )
    removed = [word for word in old_words if word not in new_words]
    added = [word for word in new_words if word not in old_words]
    sides = ("old", removed), ("new", added)
    return ", and ".join(f"only the {side} side has {' '.join(words)}" for side, words in sides if words)


def _traffic(case: CaseRecord) -> str:
    """Describe which requests a case under load sent, and at what pace."""
    assert case.own
    assert case.load
    assert case.dataset
    scale, load = case.load.settings.scale, case.load.settings.at_scale()
    count, dropped = case.dataset.requests, case.dataset.dropped
    if not case.own.is_logged:
        requests = f"{count:,} generated requests"
    elif case.own.stretch:
        requests = "requests {:,} to {:,} of your log".format(*case.own.stretch)
    elif scale == 1:
        requests = f"all {count + dropped:,} requests of your log"
    else:
        requests = "your whole log"
    if scale != 1:
        requests += f", scaled to {scale:g} times the users"
    if load.users:
        pace = f"from {load.users:,} users"
    elif load.speedup == 1:
        pace = "at their original arrival times"
    else:
        pace = f"at {load.speedup:g} times their original rate"
    parts = [f"{requests}, {pace}"]
    if dropped:
        parts.append(f"{dropped:,} exceed the maximum length and were left out")
    if load.warmup:
        parts.append(f"The first {load.warmup:,} are a warm-up")
    return ". ".join(parts)
