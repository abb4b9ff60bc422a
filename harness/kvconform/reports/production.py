"""Sentences on how well kvconform's prompt lengths and hits agree with the user's production log.

If they disagree, the first line of a verdict says so.
"""

from collections.abc import Sequence

from kvconform.estimates.production import HitAgreement, PromptAgreement
from kvconform.records.record import RunRecord


def prompts_line(prompts: PromptAgreement) -> str:
    """Say how well kvconform's prompt lengths agree with the log."""
    counts = f"{prompts.equal:,} of {prompts.requests:,} requests"
    if not prompts.cause:
        return f"kvconform's prompt lengths equal your log's in {counts}."
    return (
        f"kvconform's prompts do not agree with your log: their lengths are equal in {counts}, and "
        f"kvconform counts {prompts.tokens:,} tokens where the log has {prompts.logged_tokens:,}. "
        f"The likely cause is {prompts.cause}."
    )


def hits_line(ends: Sequence[HitAgreement], where: str, prompts_differ: bool) -> str:
    """Say how well kvconform's hit rate agrees with the log, in a sentence that begins with `where`.

    `ends` has one item, or one for each end of the range if the cache's size is a guess.
    """
    nearest = _nearest(ends)
    rates = " to ".join(dict.fromkeys(f"{rate:.1%}" for rate in sorted(end.rate for end in ends)))
    opening = f"{where} kvconform gets a hit rate of {rates}, and your log says {nearest.logged_rate:.1%}"
    if _differ(ends):
        cause = "the difference in the prompts" if prompts_differ else nearest.cause
        return f"{opening}. They do not agree. The likely cause is {cause}."
    if nearest.cause:
        return f"{opening}, which is within the range for the guessed cache size."
    return (
        f"{opening}. They agree, with identical hits in {nearest.equal:,} of {nearest.requests:,} requests."
    )


def _nearest(ends: Sequence[HitAgreement]) -> HitAgreement:
    return min(ends, key=lambda end: abs(end.rate - end.logged_rate))


def _differ(ends: Sequence[HitAgreement]) -> bool:
    """Return whether the logged hit rate disagrees with every end, and does not lie between the ends."""
    return all(end.cause for end in ends) and len({end.rate > end.logged_rate for end in ends}) == 1


def agreement_lines(
    prompts: Sequence[PromptAgreement], hits: Sequence[Sequence[HitAgreement]], where: str
) -> list[str]:
    """Return the sentences about prompts and hits, with the disagreements first."""
    prompts_differ = any(agreement.cause for agreement in prompts)
    lines = [(not agreement.cause, prompts_line(agreement)) for agreement in prompts]
    lines += [(not _differ(ends), hits_line(ends, where, prompts_differ)) for ends in hits]
    return list(dict.fromkeys(line for _, line in sorted(lines, key=lambda pair: pair[0])))


def _prompts(record: RunRecord) -> list[PromptAgreement]:
    """Return at most one prompt agreement: a disagreement if any, and the one with the most requests."""
    found = [case.logged_prompts for case in record.cases.values() if case.logged_prompts]
    return sorted(found, key=lambda agreement: (not agreement.cause, -agreement.requests))[:1]


def _hits(record: RunRecord) -> list[list[HitAgreement]]:
    """Return the hit agreements of a run, with both ends of a guessed cache size in one group."""
    groups: dict[str, list[HitAgreement]] = {}
    for name, case in sorted(record.cases.items()):
        if case.logged_hits:
            end = case.own.guess_end if case.own else None
            groups.setdefault(name.removesuffix(f"-{end}"), []).append(case.logged_hits)
    return list(groups.values())


def summary_lines(record: RunRecord, where: str) -> list[str]:
    """Return the sentences on how well a run agrees with the user's log."""
    return agreement_lines(_prompts(record), _hits(record), where)


def disagreement_clause(record: RunRecord) -> str | None:
    """Return a clause for a verdict's first line, if the run does not agree with the user's log."""
    if any(agreement.cause for agreement in _prompts(record)):
        return "kvconform's prompts do not agree with your log"
    if ends := next(filter(_differ, _hits(record)), None):
        nearest = _nearest(ends)
        simulated, logged = f"{nearest.rate:.1%}", f"{nearest.logged_rate:.1%}"
        return f"kvconform's hit rate of {simulated} does not agree with your log's {logged}"
    return None
