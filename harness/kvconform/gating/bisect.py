"""`kvconform bisect`, which finds the first release that the gate blocks."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from kvconform.errors import EngineError, InputError
from kvconform.gating.engines import SideEngines
from kvconform.gating.gate import Gate, GateResult, with_notes
from kvconform.gating.installs import InstalledEnvironments
from kvconform.gating.sides import EngineSide, Side
from kvconform.installation import environments
from kvconform.records.record import RunRecord
from kvconform.releases import parse_version
from kvconform.support.progress import say


def find_first_bad(count: int, blocks: Callable[[int], bool | None]) -> tuple[int, int]:
    """Bisect `count` releases, and return the indices of the last good one and the first bad one.

    Index 0 is known to be good, and the last index to be bad. An index is skipped if `blocks` returns None.
    """
    good, bad = 0, count - 1
    skipped = set()
    while untried := [index for index in range(good + 1, bad) if index not in skipped]:
        index = untried[len(untried) // 2]
        is_bad = blocks(index)
        if is_bad is None:
            skipped.add(index)
        elif is_bad:
            bad = index
        else:
            good = index
    return good, bad


def bisection_ends(good: Side, bad: Side) -> tuple[str, EngineSide, EngineSide]:
    """Return the package to bisect and both sides. Raise InputError if the sides cannot be bisected."""
    if (
        not (isinstance(good, EngineSide) and isinstance(bad, EngineSide) and good.vllm and bad.vllm)
        or good.wheel
        or bad.wheel
        or good.deployment
        or bad.deployment
    ):
        raise InputError("bisect takes two releases, or two pairs such as 0.32.0,0.5.5 and 0.32.0,0.5.7")
    differing = [name for name in ("vllm", "lmcache") if getattr(good, name) != getattr(bad, name)]
    if len(differing) != 1 or bool(good.lmcache) != bool(bad.lmcache):
        raise InputError("GOOD and BAD must differ in the release of vLLM or of LMCache, and not in both")
    return differing[0], good, bad


def bisect(gate: Gate, package: str, good: EngineSide, bad: EngineSide) -> GateResult:
    """Return the verdict on the step to the first release of `package` that the gate blocks."""
    first, last = getattr(good, package), getattr(bad, package)
    between = environments.releases_between(package, *sorted((first, last), key=parse_version))
    if parse_version(first) >= parse_version(last):
        between = between[::-1]
    engines = [
        replace(good, vllm=release) if package == "vllm" else replace(good, lmcache=release)
        for release in (first, *between, last)
    ]
    installs = InstalledEnvironments()
    step = (good, bad)
    records: dict[EngineSide, RunRecord] = {}

    def run_checks(engine: EngineSide) -> None:
        installs.free_disk_space_for(engine)
        (records[engine],) = gate.runner.records(engine)

    def verdict_on(old: EngineSide, new: EngineSide) -> str:
        """Return the verdict on two releases, and keep any seeds that it adds for later comparisons."""
        installs.track(old, new)
        with closing(SideEngines(gate.runner)) as started:
            records[old], records[new] = gate.with_seeds((old, new), (records[old], records[new]), started)
        return gate.comparison(records[old], records[new]).verdict

    def full_verdict(old: EngineSide, new: EngineSide) -> GateResult:
        with closing(SideEngines(gate.runner)) as started:
            return gate.verdict((old, new), (records[old], records[new]), started)

    def blocks(index: int) -> bool | None:
        try:
            run_checks(engines[index])
            verdict = verdict_on(good, engines[index])
        except EngineError as error:
            say(str(error))
            verdict = "INCONCLUSIVE"
        say(f"{engines[index].name}: {verdict}")
        return None if verdict == "INCONCLUSIVE" else verdict == "BLOCKED"

    try:
        run_checks(good)
        run_checks(bad)
        if verdict_on(good, bad) != "BLOCKED":
            return with_notes(
                full_verdict(good, bad), "Nothing was bisected, because the gate does not block this upgrade."
            )
        low, high = find_first_bad(len(engines), blocks)
        step = (engines[low], engines[high])
        notes = []
        if verdict_on(*step) != "BLOCKED":
            notes.append(f"The step from {step[0].name} does not block alone. Several steps add up.")
            step = good, step[1]
        installs.keep_only(*step)
        for engine in step:
            installs.free_disk_space_for(engine)
        verdict = full_verdict(*step)
    finally:
        installs.keep_only(*step)
    summary = f"The first release that blocks is {step[1].name}"
    if unknown := engines[low + 1 : high]:
        summary += f", or one that was inconclusive: {', '.join(engine.name for engine in unknown)}"
    report = replace(verdict.report, summary=[f"{summary}.", *verdict.report.summary])
    return with_notes(replace(verdict, report=report), *notes)
