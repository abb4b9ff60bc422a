"""The sentences of a verdict that give the cause of a loss and its fix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvconform.records.causes import ChangedSetting, Diagnosis, Rerun, changed_settings
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text, total_cost
from kvconform.reports.model import Confirmation
from kvconform.reports.names import join_with_and, join_with_braces
from kvconform.reports.scope import side_names
from kvconform.support.wording import count_text

_PINNING = "keep each session on one rank with the header X-data-parallel-rank"
# A setting that reproduces a smaller share of the loss is reported as only a part of the cause.
_WHOLE_CAUSE_SHARE = 0.75


def findings(
    comparison: Comparison, diagnoses: Sequence[Diagnosis], command: Sequence[str]
) -> Iterator[str | Confirmation]:
    """Yield the cause and the fix of each loss. Cases with the same finding are reported together."""
    groups: dict[object, list[Diagnosis]] = defaultdict(list)
    for diagnosis in diagnoses:
        groups[diagnosis.case in comparison.deciding_cases, _finding_of(comparison, diagnosis)].append(
            diagnosis
        )
    deciding_count = sum(diagnosis.case in comparison.deciding_cases for diagnosis in diagnoses)
    for group in groups.values():
        names = [diagnosis.case for diagnosis in group]
        if names[0] in comparison.deciding_cases:
            where = f" on {join_with_braces(names)}" if len(group) < deciding_count else ""
            yield from _cause_and_fix(comparison, group, where, command)
            continue
        largest = percent_text(max(comparison.costs[name].percent for name in names))
        size = f"up to {largest}" if names[1:] else largest
        start = f"Advisory: prefill grows by {size} on {join_with_braces(names)}, which does not block."
        yield " ".join([start, *map(str, _cause_and_fix(comparison, group, "", None))])


def _finding_of(comparison: Comparison, diagnosis: Diagnosis) -> object:
    """Return a key that is equal for cases whose cause and fix can be reported together."""
    if rendering := _rendering_change(comparison, diagnosis.case):
        return rendering
    is_load = comparison.costs[diagnosis.case].load is not None
    if rerun := diagnosis.pinned or diagnosis.best or diagnosis.reproduced:
        kind = (
            bool(diagnosis.pinned),
            diagnosis.best and diagnosis.best.excess_percent > 0,
            diagnosis.reproduced and diagnosis.reproduced.settings,
        )
        return rerun.settings, kind, is_load, diagnosis.why_unfinished
    return _describe_suspects(comparison, diagnosis.case), diagnosis.why_untried, diagnosis.why_unfinished


def _rendering_change(comparison: Comparison, case: str) -> str | None:
    return next(
        (change.detail for change in comparison.changes if (change.kind, change.case) == ("rendering", case)),
        None,
    )


def _cause_and_fix(
    comparison: Comparison, group: list[Diagnosis], where: str, command: Sequence[str] | None
) -> Iterator[str | Confirmation]:
    """Yield the cause and the fix for a group of cases with the same finding.

    `where` names the cases, if that is needed. With a `command`, the command that confirms the fix follows.
    """
    first = group[0]
    if rendering := _rendering_change(comparison, first.case):
        yield f"Cause{where}: {rendering}."
        return
    if first.pinned:
        yield f"Cause{where}: the balancer sends a session's requests to different ranks."
        yield _describe_fix([diagnosis.pinned for diagnosis in group if diagnosis.pinned])
    if first.best:
        yield f"Cause{where}: {join_with_and(list(map(_describe_change, first.best.settings)))}."
        yield _describe_fix([diagnosis.best for diagnosis in group if diagnosis.best])
        if command is not None and all(setting.is_flag for setting in first.best.settings):
            flags = [
                f"--new-arg={word}" for setting in first.best.settings for word in setting.old_flag.words
            ]
            yield Confirmation([*command, *flags])
    if first.reproduced:
        yield from _describe_reproduction(
            comparison, [diagnosis for diagnosis in group if diagnosis.reproduced], where
        )
    if not (first.pinned or first.best or first.reproduced):
        yield from _describe_unknown_cause(comparison, group, where)
    if first.why_unfinished:
        yield f"Not every setting was tried, because {first.why_unfinished}."


def _describe_change(setting: ChangedSetting) -> str:
    if setting.old is None:
        return f"{setting.option} is a new setting, with the value {setting.new}"
    subject = f"the default of {setting.option}" if setting.is_default else setting.option
    return f"{subject} changed from {setting.old} to {setting.new}"


def _describe_fix(reruns: list[Rerun]) -> str:
    """Say what to change, and what the reruns with that change measured."""
    settings = reruns[0].settings
    cost = total_cost(rerun.cost for rerun in reruns)
    old_flags = [setting.old_flag for setting in settings if setting.is_flag]
    flags = " ".join(word for flag in old_flags for word in (flag.name, *flag.values))
    steps = [f"add {flags}"] if flags else []
    steps += [f"change {setting.option} back to {setting.old}" for setting in settings if not setting.is_flag]
    action = join_with_and(steps) if steps else _PINNING
    result = f"the hit rate is {cost.new.rate:.1%}, against {cost.old.rate:.1%} on the old side"
    if reruns[0].requests and all(rerun.restored_requests == rerun.requests for rerun in reruns):
        result = f"all {sum(rerun.requests for rerun in reruns):,} requests have their old hits"
    if reruns[0].excess_percent <= 0:
        return f"Fix: {action}. In a rerun with that, {result}."
    if cost.percent > 0:
        result += f", and prefill is still {percent_text(cost.percent)} higher"
    return f"Partial fix: {action}. In a rerun with that, {result}."


def _describe_reproduction(comparison: Comparison, group: list[Diagnosis], where: str) -> Iterator[str]:
    """Describe a cause that no flag undoes, which was found by giving the old side the new value."""
    reruns = [diagnosis.reproduced for diagnosis in group if diagnosis.reproduced]
    (setting,) = reruns[0].settings
    old, new = side_names(comparison)
    rerun_cost = total_cost(rerun.cost for rerun in reruns)
    loss = total_cost(comparison.costs[diagnosis.case] for diagnosis in group)
    label = "Cause" if rerun_cost.percent >= _WHOLE_CAUSE_SHARE * loss.percent else "Part of the cause"
    flag = " ".join((setting.new_flag.name, *setting.new_flag.values))
    yield (
        f"{label}{where}: {_describe_change(setting)}. In a rerun with {flag}, the hit rate of {old} "
        f"falls from {rerun_cost.old.rate:.1%} to {rerun_cost.new.rate:.1%}, and that of {new} is "
        f"{loss.new.rate:.1%}."
    )
    yield f"No flag undoes this, because {new} does not take the value {setting.old}."


def _describe_unknown_cause(comparison: Comparison, group: list[Diagnosis], where: str) -> Iterator[str]:
    """Say why no cause was found, and what the user can look at instead."""
    first = group[0]
    _, new = side_names(comparison)
    suspects = _describe_suspects(comparison, first.case)
    if first.why_untried:
        yield f"Cause{where}: not looked for, because {first.why_untried}. {suspects}".strip()
    elif first.why_unfinished:
        yield f"Cause{where}: not found. {suspects}".strip()
    elif suspects:
        yield f"Cause{where}: not found. No rerun with an old setting helped. {suspects}"
    else:
        yield f"Cause{where}: not found. No cache or scheduler setting that has a flag changed."
    if refused := dict.fromkeys(
        " ".join(setting.old_flag.words) for diagnosis in group for setting in diagnosis.refused
    ):
        yield f"These old values could not be tried, because {new} does not take them: {', '.join(refused)}."
    for smallest in dict.fromkeys(diagnosis.smallest for diagnosis in group if diagnosis.smallest):
        if isinstance(smallest, str):
            yield f"No smaller case was written, because {smallest}."
        else:
            size = count_text(smallest.requests, "request")
            yield f"The smallest case on which the sides differ has {size}: {smallest.path}"


def _describe_suspects(comparison: Comparison, case: str) -> str:
    """Return a sentence that lists the settings whose value changed in a case, or "" if there are none."""
    changes = [
        f"{setting.option} {setting.old} -> {setting.new}"
        for setting in changed_settings(comparison, case)
        if setting.old
    ]
    return f"These settings differ: {', '.join(changes)}." if changes else ""
