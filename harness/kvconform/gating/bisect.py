"""The first release that blocks."""

from collections.abc import Callable
from dataclasses import replace

from kvconform.errors import EngineError, InputError
from kvconform.gating.gate import Gate, Verdict, with_notes
from kvconform.gating.installs import Installs
from kvconform.gating.sides import Engine, Side
from kvconform.records.record import RunRecord
from kvconform.releases import parse_version
from kvconform.servers import environments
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


def ends(good: Side, bad: Side) -> tuple[str, Engine, Engine]:
    """With the package to bisect."""
    if (
        not (isinstance(good, Engine) and isinstance(bad, Engine) and good.vllm and bad.vllm)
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


def bisect(gate: Gate, package: str, good: Engine, bad: Engine) -> Verdict:
    first, last = getattr(good, package), getattr(bad, package)
    between = environments.releases_between(package, *sorted((first, last), key=parse_version))
    between = between if parse_version(first) < parse_version(last) else between[::-1]
    engines = [
        replace(good, vllm=release) if package == "vllm" else replace(good, lmcache=release)
        for release in (first, *between, last)
    ]
    installs, step = Installs(), (good, bad)
    records: dict[Engine, RunRecord] = {}

    def record_of(engine: Engine) -> RunRecord:
        installs.make_room_for(engine)
        (records[engine],) = gate.runner.records(engine)
        return records[engine]

    def blocks(place: int) -> bool | None:
        try:
            verdict = gate.comparison(records[good], record_of(engines[place])).verdict
        except EngineError as error:
            say(str(error))
            verdict = "INCONCLUSIVE"
        say(f"{engines[place].name}: {verdict}")
        return None if verdict == "INCONCLUSIVE" else verdict == "BLOCKED"

    try:
        if gate.comparison(record_of(good), record_of(bad)).verdict != "BLOCKED":
            verdict = gate.verdict(good, bad, (records[good], records[bad]))
            return with_notes(verdict, "Nothing was bisected, as these two releases do not block.")
        low, high = narrowed(len(engines), blocks)
        step, notes = (engines[low], engines[high]), []
        if gate.comparison(*map(records.__getitem__, step)).verdict != "BLOCKED":
            notes.append(f"The step from {step[0].name} does not block alone. Several steps add up.")
            step = good, step[1]
        installs.keep_only(*step)
        for engine in step:
            installs.make_room_for(engine)
        verdict = gate.verdict(*step, (records[step[0]], records[step[1]]))
    finally:
        installs.keep_only(*step)
    found = f"The first release that blocks is {step[1].name}"
    if unknown := engines[low + 1 : high]:
        found += f", or one that was inconclusive: {', '.join(engine.name for engine in unknown)}"
    report = replace(verdict.report, findings=[f"{found}.", *verdict.report.findings])
    return with_notes(replace(verdict, report=report), *notes)
