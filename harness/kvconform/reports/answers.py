"""The sentences with which `simulate` answers: the fewest GPUs for a target, or else what the points gave."""

from collections.abc import Iterator, Sequence

from kvconform.reports.load import seconds_text
from kvconform.reports.names import join_with_and
from kvconform.reports.sweep import SweepPoint, short_name, varied_settings
from kvconform.reports.targets import TIMING_ERROR, Candidate, Sizing, TtftTarget, describes_traffic
from kvconform.support.wording import agreeing, count_text

_KNOWN_ERROR = f"the timing model's known error of {TIMING_ERROR:.0%}"
_MAX_ANSWERS_IN_A_HEADLINE = 4


def metrics_headline(points: Sequence[SweepPoint]) -> str:
    """Return the hit rate and TTFT of a single point, or their ranges over a sweep."""
    steady = [point for point in points if not point.first_run.is_overloaded]
    if len(points) == 1:
        (point,) = points
        ttft = f"TTFT p90 is {seconds_text(point.first_run.first_token_p90_s)}"
        return (
            f"On {count_text(point.load.gpus, 'GPU')}, the hit rate is {point.hit_percent:.1f}% "
            f"of a possible {point.ideal_percent:.1f}%, and {ttft if steady else 'the server is overloaded'}."
        )
    rates = sorted(point.hit_percent for point in points)
    hits = f"The hit rate is {' to '.join(dict.fromkeys(f'{rate:.1f}%' for rate in (rates[0], rates[-1])))}"
    if not steady:
        return f"{hits}, and every point is overloaded."
    best = min(steady, key=lambda point: point.first_run.first_token_p90_s)
    overloaded = f", and {len(points) - len(steady)} of {len(points)} points overloaded"
    return (
        f"{hits}{overloaded if len(steady) < len(points) else ''}. The lowest TTFT p90 is "
        f"{seconds_text(best.first_run.first_token_p90_s)}, with {short_name(best, points)}."
    )


def target_answer(found: Sequence[Sizing], target: TtftTarget) -> tuple[str, list[str]]:
    """Return the headline that answers a target, and the lines that qualify it."""
    if len(found) == 1:
        (sizing,) = found
        at = f" at {sizing.settings}" if sizing.settings else ""
        return _answer(sizing, f"{target}{at}"), list(_caveats(sizing))
    has_several_cases = len({sizing.case for sizing in found}) > 1
    labels = [
        ", ".join(filter(None, [sizing.case if has_several_cases else "", sizing.settings]))
        for sizing in found
    ]
    if len(found) <= _MAX_ANSWERS_IN_A_HEADLINE:
        counts = [
            f"{sizing.best.gpus if sizing.best else 'none of those tried'} for {label}"
            for sizing, label in zip(found, labels, strict=True)
        ]
        headline = f"The fewest GPUs that keep {target}: {'; '.join(counts)}."
    else:
        met = sum(1 for sizing in found if sizing.best)
        headline = f"Some point keeps {target} for {met} of {len(found)} loads."
    lines = [
        " ".join([f"{label}: {_answer(sizing, str(target))}", *_caveats(sizing)])
        for sizing, label in zip(found, labels, strict=True)
    ]
    return headline, lines


def _answer(sizing: Sizing, goal: str) -> str:
    if best := sizing.best:
        claim = agreeing(best.gpus, f"keep {goal}")
        return f"{count_text(best.gpus, 'GPU')} {claim}: {_result(best, sizing)}."
    steady = [candidate for candidate in sizing.candidates if not candidate.obstacle]
    if steady:
        nearest = min(steady, key=lambda candidate: candidate.ratio)
        reason = f"The nearest is {_result(nearest, sizing)}, on {count_text(nearest.gpus, 'GPU')}."
    elif sizing.candidates[-1].obstacle == "too few users":
        return f"No point shows {goal}, because fewer users ran than were asked for."
    else:
        reason = f"The queue was still growing on {count_text(sizing.candidates[-1].gpus, 'GPU')}."
    return f"No point keeps {goal}. {reason}"


def _result(candidate: Candidate, sizing: Sizing) -> str:
    """Return a candidate's TTFT and its settings, as in "1.20 s with replicas 4"."""
    varied = varied_settings([other.points[0] for other in sizing.candidates])
    settings = candidate.points[0].settings_text(name for name in varied if not describes_traffic(name))
    ttft = " and ".join(map(seconds_text, candidate.ttft_s.values()))
    return f"{ttft} with {settings}" if settings else ttft


def _on_gpus(candidate: Candidate, sizing: Sizing) -> str:
    return f"{count_text(candidate.gpus, 'GPU')} ({_result(candidate, sizing)})"


def _caveats(sizing: Sizing) -> Iterator[str]:
    """Yield the sentences on what could make another number of GPUs the right one."""
    best = sizing.best
    fewer = [candidate for candidate in sizing.candidates if not best or candidate.gpus < best.gpus]
    if best and best.is_close:
        safe = next((other for other in sizing.candidates if other.meets and not other.is_close), None)
        other = f"For a wider margin, take {_on_gpus(safe, sizing)}." if safe else "No point has a wider one."
        yield f"The margin of {1 - best.ratio:.0%} is within {_KNOWN_ERROR}. {other}"
    if near := next((candidate for candidate in fewer if candidate.is_close), None):
        yield (
            f"{_on_gpus(near, sizing)} might do: the miss of {near.ratio - 1:.0%} is within {_KNOWN_ERROR}."
        )
    if any(len(candidate.points) > 1 for candidate in sizing.candidates):
        yield from _about_a_guess(sizing, fewer)
    if not best and sizing.candidates[-1].obstacle != "too few users":
        yield "Try more GPUs, with larger values in --vary replicas=A,B or --vary tp=A,B."
    elif best and best.gpus > 1 and not fewer:
        yield "No point with fewer GPUs was run."


def _about_a_guess(sizing: Sizing, fewer: Sequence[Candidate]) -> Iterator[str]:
    yield "The cache's size is a guess, so a point must meet the target at both of its ends."
    at_one_end = (Candidate(tried.target, [point]) for tried in fewer for point in tried.points)
    if lucky := next((candidate for candidate in at_one_end if candidate.meets), None):
        yield (
            f"At the {lucky.points[0].guess_end} end alone, {_on_gpus(lucky, sizing)} would do. "
            "Give `init` a --startup-log, which has the real size."
        )


def timing_lines(points: Sequence[SweepPoint]) -> Iterator[str]:
    """Yield what a target's marks rest on, where that is more than the table shows."""
    if (seeds := max(len(point.load.runs) for point in points)) > 1:
        yield f"The table has each point's first seed, and the target is judged on the worst of {seeds}."
    modelled = [point.record.layout for point in points if point.load.settings.speed.step_ms is None]
    gpus = {layout.hardware for layout in modelled if layout and layout.hardware}
    if unchecked := sorted(name.upper() for name in gpus - {"h100", "a100"}):
        yield (
            "The timing model's error is known for the H100 and the A100, and not for the "
            f"{join_with_and(unchecked)}. An L40 was 2.5 times slower than modelled. "
            "Time your own server, and set load.speed."
        )
