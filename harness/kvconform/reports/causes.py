"""Cause and remedy, in sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvconform.records.causes import ChangedSetting, Diagnosis, Rerun, changed_settings
from kvconform.records.compare import Comparison
from kvconform.records.cost import percent_text, total_cost
from kvconform.reports.load import shift_text
from kvconform.reports.model import Confirmation
from kvconform.reports.names import braced


def findings(
    comparison: Comparison, diagnoses: Sequence[Diagnosis], command: Sequence[str]
) -> Iterator[str | Confirmation]:
    """Cases with the same finding are told together."""
    alike: dict[object, list[Diagnosis]] = defaultdict(list)
    rendered = {change.case: change.detail for change in comparison.changes if change.kind == "rendering"}
    for one in diagnoses:
        if one.case in rendered:
            yield f"Cause on {one.case}: {rendered[one.case]}."
        elif one.pinned:
            yield f"Cause on {one.case}: the balancer sends a session's requests to different ranks."
            yield _remedy([one.pinned], comparison.new.engine_name)
        elif one.best:
            alike[one.best.settings, one.best.harm > 0, one.why_unfinished, one.best.cost.gpu_time].append(
                one
            )
        else:
            alike[_suspects(comparison, one.case), one.why_untried, one.why_unfinished].append(one)
    for group in alike.values():
        first = group[0]
        where = f" on {braced([one.case for one in group])}" if len(group) < len(diagnoses) else ""
        suspects = _suspects(comparison, first.case)
        if first.best:
            yield f"Cause{where}: {'; '.join(map(_cause, first.best.settings))}."
            yield _remedy([one.best for one in group if one.best], comparison.new.engine_name)
            flags = [f"--new-arg={word}" for one in first.best.settings for word in one.undone.words]
            yield Confirmation([*command, *flags])
        elif first.why_untried:
            yield f"Cause{where}: not looked for, as {first.why_untried}. {suspects}".strip()
        elif first.why_unfinished:
            yield f"Cause{where}: not found. {suspects}".strip()
        else:
            cause = "not found" if any(one.refused for one in group) else "not a setting"
            yield f"Cause{where}: {cause}. No flag that undoes a changed setting brings any hits back."
        if refused := dict.fromkeys(flag for one in group if not one.best for flag in one.refused):
            yield f"{comparison.new.engine_name} does not start with {', nor with '.join(refused)}."
        if first.why_unfinished:
            yield f"Not every flag was tried, as {first.why_unfinished}."
        for found in dict.fromkeys(one.smallest for one in group if one.smallest):
            if isinstance(found, str):
                yield f"Not shrunk, as {found}."
            else:
                yield f"The smallest case on which they differ has {found.requests} requests: {found.path}"


def _cause(setting: ChangedSetting) -> str:
    if setting.old is None:
        return f"{setting.option} is new, and is {setting.new}"
    return (
        f"{'the default of ' * setting.is_default}{setting.option} went from {setting.old} to {setting.new}"
    )


def _suspects(comparison: Comparison, case: str) -> str:
    settings = changed_settings(comparison.old.case(case), comparison.new.case(case))
    told = [f"{one.option[2:]} {one.old} -> {one.new}" for one in settings if one.old is not None]
    return f"These settings differ: {', '.join(told)}." if told else ""


def _remedy(reruns: list[Rerun], engine: str) -> str:
    flags = " ".join(word for one in reruns[0].settings for word in (one.undone.name, *one.undone.values))
    flags = flags or "each session pinned to a rank by the header X-data-parallel-rank"
    if (first := reruns[0]).cost.gpu_time:
        rates = f"a hit rate of {first.cost.new.rate:.1%}, against {first.cost.old.rate:.1%} before"
        found = f"rerun: {rates}; modelled GPU time {shift_text(first.cost.gpu_time)}"
        if first.harm <= 0:
            return f"Remedy: with {flags}, {engine} is within the policy's limits ({found})."
        return f"Partial remedy: with {flags}, {engine} is still over the policy's limits ({found})."
    restored, requests = sum(one.restored for one in reruns), sum(one.requests for one in reruns)
    percent = total_cost(one.cost for one in reruns).percent
    counted = f"rerun, {restored:,} of {requests:,} requests"
    if restored == requests:
        return f"Remedy: with {flags}, {engine} has all the old hits ({counted})."
    if percent <= 0:
        return f"Remedy: with {flags}, {engine} prefills no more than before ({counted} have their old hits)."
    return (
        f"Partial remedy: with {flags}, {engine} still prefills {percent_text(percent)} more "
        f"({counted} have their old hits)."
    )
