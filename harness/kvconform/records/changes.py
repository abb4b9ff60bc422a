"""What differs between two run records, one kind of change to a function."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from msgspec import Struct, to_builtins

from kvconform.records.cost import cost_of, percent_text
from kvconform.records.latency import LATENCIES, LatencyFigures
from kvconform.records.record import CaseRecord, Check, ModelRecord, Outcome, RunRecord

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
)
HITS, GPU_TIME, FIRST_TOKEN = "hits", "gpu_time", "first_token"
"""The kinds of change that have a `percent`."""
_RIGHT_BEHAVIOURS = {"counters_recount_waiting": "no"}


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    """What `--accept` takes."""
    detail: str
    blocks: bool
    """For a behaviour, and for a change that has a `percent`, the policy sets it."""
    case: str = ""
    percent: float | None = None
    """How much more it costs: in prefill, in GPU time or in the wait for the first token, by its kind."""
    noise: float = 0
    """So much of `percent` may be chance."""
    is_fix: bool = False
    accepted: str | None = None
    """The reason for letting it through."""
    is_final: bool = False
    """Nothing lets it through, since it would pass hits that were not measured."""

    @property
    def effect(self) -> Literal["blocks", "accepted", "fixed", "harmless"]:
        if self.blocks:
            return "accepted" if self.accepted else "blocks"
        return "fixed" if self.is_fix else "harmless"


def _differences(before: Struct, after: Struct) -> dict[str, str]:
    was, now = to_builtins(before), to_builtins(after)
    return {key: f"{key} {was[key]} -> {now[key]}" for key in was if was[key] != now[key]}


def model_changes(model: str, before: ModelRecord, after: ModelRecord) -> Iterator[Change]:
    if before.fingerprint != after.fingerprint:
        was, now = ((side.fingerprint or "none")[:12] for side in (before, after))
        yield Change("tokenizer", f"tokenizer:{model}", f"fingerprint {was} -> {now}", blocks=True)
    for name in dict.fromkeys([*BEHAVIOURS, *before.behaviours]):
        old, new = before.behaviours.get(name), after.behaviours.get(name)
        if old not in (None, new):
            detail = f"{old} -> {'not observed' if new is None else new}"
            is_fix = (name, new) in _RIGHT_BEHAVIOURS.items()
            yield Change("behaviour", name, detail, blocks=False, is_fix=is_fix)


def check_changes(old: RunRecord, new: RunRecord) -> Iterator[Change]:
    """An error, and a check that we could not make, are no change. faults.py tells of those."""
    before, after = checks_by_name(old), checks_by_name(new)
    for name, check in (before | after).items():
        was, now = (side[name].outcome if name in side else "not run" for side in (before, after))
        is_unjudged = now == "error" or (now == "skipped" and check.blame == "kvconform")
        if was != now and not is_unjudged:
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
            )
    for name in sorted(set(new.other_failures) - set(old.other_failures)):
        yield Change("check", name, "this test of your own now fails", blocks=True)


def _only_lacks_an_estimate(check: Check, new: RunRecord) -> bool:
    """As on a release that is newer than our rules. Its hits are compared with the old ones instead."""
    return check.outcome == "skipped" and check.blame == "no estimate" and new.has_hits(check.case)


def checks_by_name(record: RunRecord) -> dict[str, Check]:
    """A team's check can have parameters of its own. Then its worst outcome counts."""
    return {
        check.name: check
        for check in sorted(
            record.checks, key=lambda check: (check.case, check.check, get_args(Outcome).index(check.outcome))
        )
    }


def dataset_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    if before.dataset and not after.dataset:
        yield Change("dataset", f"dataset:{name}", "no longer recorded", blocks=True, case=name)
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
    cost = cost_of(before, after)
    for tier, hits in before.hits_by_tier.items():
        where = f"in {tier}: " if tier else ""
        if tier not in after.hits_by_tier:
            yield Change("hits", f"hits:{name}", f"{where}no longer measured", True, name, is_final=True)
            continue
        was, now = np.array(hits.observed), np.array(after.hits_by_tier[tier].observed)
        if len(was) != len(now):
            detail = f"{was.sum():,} -> {now.sum():,} tokens, on other requests"
        elif (difference := now - was).any():
            first = int(np.flatnonzero(difference)[0])
            gained, lost = int(difference.clip(min=0).sum()), int(-difference.clip(max=0).sum())
            detail = f"{gained:,} tokens gained, {lost:,} lost; "
            detail += f"first at request {first} ({was[first]} -> {now[first]})"
        else:
            continue
        yield Change(
            "hits",
            f"hits:{name}",
            where + detail,
            not tier and bool(now.sum() < was.sum()),  # what one tier loses, the other may give
            name,
            percent=cost.percent if cost and not tier else None,
            is_fix=bool(now.sum() > was.sum()),
        )


def load_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """In place of `hit_changes`. Under load single requests always differ, so only the totals count."""
    if before.load and not after.load:
        yield Change(HITS, f"{HITS}:{name}", "no longer measured under load", True, name, is_final=True)
    if not (before.load and after.load and (cost := cost_of(before, after))):
        return
    if differences := _differences(before.load.settings, after.load.settings):
        yield Change("load", f"load:{name}", ", ".join(differences.values()), blocks=False, case=name)
    for kind, moved, what, words in (
        (GPU_TIME, cost.gpu_time, "modelled GPU time", ("more", "less")),
        (FIRST_TOKEN, cost.first_token, "modelled first token, p90", ("later", "sooner")),
    ):
        if moved and moved.is_beyond_noise:
            detail = f"{what}: {percent_text(moved.percent)} {words[moved.percent < 0]}"
            if kind == FIRST_TOKEN and (before.load.is_overloaded or after.load.is_overloaded):
                detail = f"it is {'now' if after.load.is_overloaded else 'no longer'} overloaded"
            elif moved.noise:
                detail += f" (noise {percent_text(moved.noise)})"
            noise, is_fix = moved.noise or 0, moved.percent < 0
            yield Change(kind, f"{kind}:{name}", detail, False, name, moved.percent, noise, is_fix)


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


def latency_changes(name: str, before: LatencyFigures, after: LatencyFigures) -> Iterator[Change]:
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
