"""The first release that blocks."""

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


def narrowed(count: int, blocks: Callable[[int], bool | None]) -> tuple[int, int]:
    """The last good and the first bad of `count` places. The ends are known, and None is passed over."""
    good, bad, passed_over = 0, count - 1, set()
    while untried := [place for place in range(good + 1, bad) if place not in passed_over]:
        place = untried[len(untried) // 2]
        if (is_bad := blocks(place)) is None:
            passed_over.add(place)
        else:
            good, bad = (good, place) if is_bad else (place, bad)
    return good, bad


def ends(good: Side, bad: Side) -> tuple[str, EngineSide, EngineSide]:
    """With the package to bisect."""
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
    first, last = getattr(good, package), getattr(bad, package)
    between = environments.releases_between(package, *sorted((first, last), key=parse_version))
    between = between if parse_version(first) < parse_version(last) else between[::-1]
    engines = [
        replace(good, vllm=release) if package == "vllm" else replace(good, lmcache=release)
        for release in (first, *between, last)
    ]
    installs, step = InstalledEnvironments(), (good, bad)
    records: dict[EngineSide, RunRecord] = {}

    def record(engine: EngineSide) -> None:
        installs.make_room_for(engine)
        (records[engine],) = gate.runner.records(engine)

    def verdict_on(old: EngineSide, new: EngineSide) -> str:
        """Each release keeps the seeds that one comparison adds, for the next."""
        installs.track(old, new)
        with closing(SideEngines(gate.runner)) as started:
            records[old], records[new] = gate.with_seeds((old, new), (records[old], records[new]), started)
        return gate.comparison(records[old], records[new]).verdict

    def full_verdict(old: EngineSide, new: EngineSide) -> GateResult:
        with closing(SideEngines(gate.runner)) as started:
            return gate.verdict((old, new), (records[old], records[new]), started)

    def blocks(place: int) -> bool | None:
        try:
            record(engines[place])
            verdict = verdict_on(good, engines[place])
        except EngineError as error:
            say(str(error))
            verdict = "INCONCLUSIVE"
        say(f"{engines[place].name}: {verdict}")
        return None if verdict == "INCONCLUSIVE" else verdict == "BLOCKED"

    try:
        record(good)
        record(bad)
        if verdict_on(good, bad) != "BLOCKED":
            return with_notes(
                full_verdict(good, bad), "Nothing was bisected, as these two releases do not block."
            )
        low, high = narrowed(len(engines), blocks)
        step, notes = (engines[low], engines[high]), []
        if verdict_on(*step) != "BLOCKED":
            notes.append(f"The step from {step[0].name} does not block alone. Several steps add up.")
            step = good, step[1]
        installs.keep_only(*step)
        for engine in step:
            installs.make_room_for(engine)
        verdict = full_verdict(*step)
    finally:
        installs.keep_only(*step)
    found = f"The first release that blocks is {step[1].name}"
    if unknown := engines[low + 1 : high]:
        found += f", or one that was inconclusive: {', '.join(engine.name for engine in unknown)}"
    report = replace(verdict.report, summary=[f"{found}.", *verdict.report.summary])
    return with_notes(replace(verdict, report=report), *notes)
