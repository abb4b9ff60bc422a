"""What differs between two run records, one kind of change to a function."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from msgspec import Struct, to_builtins

from kvconform.records.cost import Cost, cost_of, shift_text
from kvconform.records.latency import LATENCIES, LatencyMetrics
from kvconform.records.metric_changes import MetricChange
from kvconform.records.record import CaseRecord, CheckRecord, ModelRecord, Outcome, RunRecord

_BATCHES = 4
_FEWEST_SAMPLES = 3 * _BATCHES
_SMALLEST_LATENCY_CHANGE = 0.1
BEHAVIOURS = (
    "default_block_size",
    "freeing_rule",
    "last_token_rule",
    "details_without_hit",
    "over_long_request",
    "reset_reply",
    "metric_names",
    "counters_recount_waiting",
    "event_format",
    "removal_events",
)
HITS, GPU_TIME, FIRST_TOKEN = "hits", "gpu_time", "first_token"
"""The kinds of change that have a `shift`."""
_RIGHT_BEHAVIOURS = {"counters_recount_waiting": "no"}


Effect = Literal["blocks", "in doubt", "unresolved", "accepted", "advisory", "fixed", "tolerated", "noted"]


@dataclass(frozen=True)
class Change:
    """One difference between two run records."""

    kind: str
    name: str
    """What `--accept` takes."""
    detail: str
    blocks: bool
    """Whether it fails the policy, before any acceptance. The policy sets it for a behaviour or a shift."""
    case: str = ""
    shift: MetricChange | None = None
    """How much more it costs: in prefill, in GPU time or in TTFT, according to its kind."""
    limit: float | None = None
    """The most that the policy and its acceptances allow for the shift."""
    is_unresolved: bool = False
    """It fails only because the seeds could not show that it is within the limit."""
    is_advisory: bool = False
    is_fix: bool = False
    accepted: str | None = None
    """The reason for letting it through."""
    is_final: bool = False
    """Nothing lets it through, since it would pass hits that were not measured."""
    is_one_sided: bool = False
    """It says only that one side has a result that the other lacks."""
    is_in_doubt: bool = False
    """It would block, but a gap could explain it."""

    @property
    def effect(self) -> Effect:
        if not self.blocks:
            return "fixed" if self.is_fix else "tolerated" if self.shift else "noted"
        if self.accepted:
            return "accepted"
        if self.is_advisory:
            return "advisory"
        return "unresolved" if self.is_unresolved else "in doubt" if self.is_in_doubt else "blocks"


def _differences(before: Struct, after: Struct) -> dict[str, str]:
    was, now = to_builtins(before), to_builtins(after)
    return {key: f"{key} {was[key]} -> {now[key]}" for key in was if was[key] != now[key]}


def model_changes(model: str, before: ModelRecord, after: ModelRecord) -> Iterator[Change]:
    if before.fingerprint != after.fingerprint:
        was, now = ((side.fingerprint or "none")[:12] for side in (before, after))
        yield Change(
            "tokenizer",
            f"tokenizer:{model}",
            f"fingerprint {was} -> {now}",
            blocks=True,
            is_one_sided="none" in (was, now),
        )
    for name in dict.fromkeys([*BEHAVIOURS, *before.behaviours]):
        old, new = before.behaviours.get(name), after.behaviours.get(name)
        if old not in (None, new):
            detail = f"{old} -> {'not observed' if new is None else new}"
            is_fix = (name, new) in _RIGHT_BEHAVIOURS.items()
            yield Change("behaviour", name, detail, blocks=False, is_fix=is_fix, is_one_sided=new is None)


def check_changes(old: RunRecord, new: RunRecord) -> Iterator[Change]:
    """An error, and a check that we could not make, are no change. blame.py tells of those."""
    before, after = checks_by_name(old), checks_by_name(new)
    for name, check in (before | after).items():
        was, now = (side[name].outcome if name in side else "not run" for side in (before, after))
        is_unjudged = now == "error" or (now == "skipped" and check.blame == "kvconform")
        if was != now and not is_unjudged and not (now == "not run" and _is_left_out(check, old, new)):
            cause = after[name].first_line if name in after else ""
            # A check that passed and is no longer made vouches for nothing.
            is_gone = was == "passed" and now != "xfailed" and not _only_lacks_an_estimate(check, new)
            yield Change(
                "check",
                name,
                f"{was} -> {now}: {cause}" if cause else f"{was} -> {now}",
                # Rules that are only supposed judge nothing. The hits are compared directly instead.
                blocks=check.blame != "supposed rules" if now == "failed" else is_gone,
                case=check.case,
                is_fix=was in ("failed", "xfailed") and now == "passed",
                is_one_sided=not {was, now}.isdisjoint({"not run", "skipped", "error"}),
            )
    for name in sorted(set(new.other_failures) - set(old.other_failures)):
        yield Change("check", name, "this test of your own now fails", blocks=True)


def _is_left_out(check: CheckRecord, old: RunRecord, new: RunRecord) -> bool:
    """Return whether the new run lacks a check on purpose: it was not selected, or its tier was removed."""
    before, after = old.case(check.case), new.case(check.case)
    had_a_tier, has_a_tier = (bool(case.layout and case.layout.tiers) for case in (before, after))
    return check.name in new.deselected or bool(after.load and had_a_tier and not has_a_tier)


def _only_lacks_an_estimate(check: CheckRecord, new: RunRecord) -> bool:
    """As on a release that is newer than our rules. Its hits are compared with the old ones instead."""
    return check.outcome == "skipped" and check.blame == "no estimate" and new.has_hits(check.case)


def checks_by_name(record: RunRecord) -> dict[str, CheckRecord]:
    """A team's check can have parameters of its own. Then its worst outcome counts."""
    return {
        check.name: check
        for check in sorted(
            record.checks, key=lambda check: (check.case, check.check, get_args(Outcome).index(check.outcome))
        )
    }


def dataset_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    if before.dataset and not after.dataset:
        yield Change(
            "dataset", f"dataset:{name}", "no longer recorded", blocks=True, case=name, is_one_sided=True
        )
    elif before.dataset and after.dataset and (found := _differences(before.dataset, after.dataset)):
        sizes = ", ".join(text for key, text in found.items() if key != "sha256")
        yield Change(
            "dataset", f"dataset:{name}", sizes or "same sizes, other content", blocks=True, case=name
        )


def rendering_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    was, now = before.rendering, after.rendering
    if not (was and now and before.dataset == after.dataset):
        return
    if differing := {
        index for index, pair in enumerate(zip(was.hashes, now.hashes, strict=False)) if len(set(pair)) > 1
    }:
        # Both agree with ours, and so with each other, up to the first departure of either.
        departures = [one for one in (*was.departures, *now.departures) if one.request in differing]
        first = min(departures, key=lambda one: (one.request, one.token), default=f"request {min(differing)}")
        detail = f"{len(differing)} of {len(now.hashes)} requests are rendered differently, first {first}"
        is_ours = not any(one.request in differing for one in now.departures)
        yield Change("rendering", f"rendering:{name}", detail, blocks=not is_ours, case=name, is_fix=is_ours)


def geometry_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Any cost shows in the case's hits."""
    if before.geometry and after.geometry and (found := _differences(before.geometry, after.geometry)):
        yield Change("geometry", f"geometry:{name}", ", ".join(found.values()), blocks=False, case=name)


def hit_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield the changes in a case's hits, and in its modelled times if either record has those."""
    has_modelled_times = before.load or after.load
    return (_changes_in_totals if has_modelled_times else _changes_by_request)(name, before, after)


def _changes_by_request(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield one change for all tiers of a sequential case, since one tier may supply what another lost."""
    details, cost = [], cost_of(before, after)
    for tier, hits in before.hits_by_tier.items():
        now = after.hits_by_tier.get(tier)
        if detail := _hit_difference(hits.observed, now.observed) if now else "no longer measured":
            details.append(f"in {tier}: {detail}" if tier else detail)
    if not details:
        return
    is_unmeasured = bool(before.hits_by_tier.keys() - after.hits_by_tier.keys())
    was, is_now = (sum(case.hits.observed) if case.hits else 0 for case in (before, after))
    yield Change(
        HITS,
        f"{HITS}:{name}",
        "; ".join(details),
        blocks=is_unmeasured or (cost is None and is_now < was),
        case=name,
        shift=cost.prefill if cost else None,
        is_fix=is_now > was,
        is_final=is_unmeasured,
        is_one_sided=is_unmeasured or cost is None,
    )


def _hit_difference(was: list[int], now: list[int]) -> str | None:
    if len(was) != len(now):
        return f"{sum(was):,} -> {sum(now):,} tokens, on other requests"
    if not (difference := np.subtract(now, was)).any():
        return None
    first = int(np.flatnonzero(difference)[0])
    gained, lost = int(difference.clip(min=0).sum()), int(-difference.clip(max=0).sum())
    return f"{gained:,} tokens gained, {lost:,} lost; first at request {first} ({was[first]} -> {now[first]})"


def _changes_in_totals(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield the changes of a case under load. Single requests always differ there, so only totals count."""
    if before.load and not after.load:
        yield Change(
            HITS,
            f"{HITS}:{name}",
            "no longer measured under load",
            True,
            name,
            is_final=True,
            is_one_sided=True,
        )
    if not (before.load and after.load and (cost := cost_of(before, after))):
        return
    if differences := _differences(before.load.settings, after.load.settings):
        yield Change("load", f"load:{name}", ", ".join(differences.values()), blocks=False, case=name)
    yield from (change for change in cost_changes(name, cost) if change.shift and not change.shift.is_exact)


def cost_changes(name: str, cost: Cost) -> Iterator[Change]:
    """Yield a change for each metric of a cost, whether or not that metric moved."""
    shifts = {HITS: cost.prefill}
    if cost.load:
        shifts |= {GPU_TIME: cost.load.gpu_time, FIRST_TOKEN: cost.load.first_token}
    for kind, shift in shifts.items():
        detail = f"{metric_name(kind, cost)}: {shift_text(shift)}"
        is_overload = kind == FIRST_TOKEN and cost.load is not None and cost.load.becomes_overloaded
        if is_overload:
            detail = "only the new side is overloaded: its queue grows for as long as requests arrive"
        yield Change(kind, f"{kind}:{name}", detail, is_overload, name, shift, is_fix=shift.interval()[1] < 0)


def metric_name(kind: str, cost: Cost) -> str:
    if kind == FIRST_TOKEN and cost.load and cost.load.was_overloaded:
        return "modelled time to finish the traffic"
    return {HITS: "prefill tokens", GPU_TIME: "modelled GPU time", FIRST_TOKEN: "modelled TTFT p90"}[kind]


def why_latency_does_not_compare(name: str, old: RunRecord, new: RunRecord) -> str | None:
    was, now = old.case(name).latency, new.case(name).latency
    assert was
    assert now
    reasons = {
        "only one run had real weights": was.weightless != now.weightless,
        "the machines differ": old.machine != new.machine,
        "the speed-ups differ": was.speedup != now.speedup,
        "the datasets differ": old.case(name).dataset != new.case(name).dataset,
        "the client fell behind": was.client_fell_behind or now.client_fell_behind,
        "it has too few requests to measure the noise": len(now.samples.e2e_ms) < _FEWEST_SAMPLES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def latency_changes(name: str, before: LatencyMetrics, after: LatencyMetrics) -> Iterator[Change]:
    """The noise is how far the median wanders from one part of a run to the next."""
    for metric in LATENCIES:
        runs = [np.array(side.samples_of(metric)) for side in (before, after)]
        if min(map(len, runs)) < _FEWEST_SAMPLES:
            continue
        was, now = (float(np.median(samples)) for samples in runs)
        noise = sum(
            float(np.ptp([np.median(part) for part in np.array_split(samples, _BATCHES)])) for samples in runs
        )
        if abs(now - was) > max(noise, _SMALLEST_LATENCY_CHANGE * was):
            detail = f"{metric} p50 {was:.2f} -> {now:.2f} (noise {noise:.2f}), {after.label}"
            yield Change("latency", f"latency:{name}", detail, blocks=False, case=name)
