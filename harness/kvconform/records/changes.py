"""The differences between two run records, with one function for each kind of change."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from msgspec import Struct, to_builtins

from kvconform.records.cost import Cost, cost_of, metric_change_text
from kvconform.records.latency import LATENCIES, LatencyMetrics
from kvconform.records.metric_changes import MetricChange
from kvconform.records.record import CaseRecord, CheckRecord, ModelRecord, Outcome, RunRecord

_NOISE_BATCHES = 4
_MIN_SAMPLES = 3 * _NOISE_BATCHES
_MIN_LATENCY_CHANGE = 0.1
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
HITS, GPU_TIME, TTFT = "hits", "gpu_time", "first_token"
"""The kinds of change that have a `metric_change`."""
_CORRECT_BEHAVIOURS = {"counters_recount_waiting": "no"}


Effect = Literal["blocks", "in doubt", "unresolved", "accepted", "advisory", "fixed", "tolerated", "noted"]


@dataclass(frozen=True)
class Change:
    """One difference between two run records."""

    kind: str
    name: str
    """The name by which `--accept` and a policy refer to the change."""
    detail: str
    blocks: bool
    """True if the change violates the policy, before any acceptance.

    The policy sets this for a change of a behaviour or of a metric.
    """
    case: str = ""
    metric_change: MetricChange | None = None
    """The change in prefill tokens, GPU time or TTFT, according to `kind`."""
    limit: float | None = None
    """The largest `metric_change`, in percent, that the policy and its acceptances allow."""
    is_unresolved: bool = False
    """True if the change fails only because the seeds could not show that it is within the limit."""
    is_advisory: bool = False
    is_fix: bool = False
    accepted: str | None = None
    """The reason why the change is accepted, or None if it is not."""
    is_final: bool = False
    """True if the change cannot be accepted, because that would pass hits that were not measured."""
    is_one_sided: bool = False
    """True if the change says only that one side has a result that the other side lacks."""
    is_in_doubt: bool = False
    """True if something that could not be measured may explain the change, so that it does not block."""

    @property
    def effect(self) -> Effect:
        """Return what the change means for the verdict."""
        if not self.blocks:
            if self.is_fix:
                return "fixed"
            return "tolerated" if self.metric_change else "noted"
        if self.accepted:
            return "accepted"
        if self.is_advisory:
            return "advisory"
        if self.is_unresolved:
            return "unresolved"
        return "in doubt" if self.is_in_doubt else "blocks"


def _differences(before: Struct, after: Struct) -> dict[str, str]:
    """Describe each field that differs, as in "block_size 16 -> 64", under the field's name."""
    old, new = to_builtins(before), to_builtins(after)
    return {key: f"{key} {old[key]} -> {new[key]}" for key in old if old[key] != new[key]}


def model_changes(model: str, before: ModelRecord, after: ModelRecord) -> Iterator[Change]:
    """Yield the changes in a model's tokenizer and in the engine behaviours probed on that model."""
    if before.fingerprint != after.fingerprint:
        old_hash, new_hash = ((side.fingerprint or "none")[:12] for side in (before, after))
        yield Change(
            "tokenizer",
            f"tokenizer:{model}",
            f"fingerprint {old_hash} -> {new_hash}",
            blocks=True,
            is_one_sided="none" in (old_hash, new_hash),
        )
    for name in dict.fromkeys([*BEHAVIOURS, *before.behaviours]):
        old, new = before.behaviours.get(name), after.behaviours.get(name)
        if old not in (None, new):
            detail = f"{old} -> {'not observed' if new is None else new}"
            is_fix = (name, new) in _CORRECT_BEHAVIOURS.items()
            yield Change("behaviour", name, detail, blocks=False, is_fix=is_fix, is_one_sided=new is None)


def check_changes(old: RunRecord, new: RunRecord) -> Iterator[Change]:
    """Yield the checks whose outcome changed, and the user's tests that now fail.

    An error, or a check that kvconform could not run, is not a change. blame.py reports those.
    """
    before, after = checks_by_name(old), checks_by_name(new)
    for name, check in (before | after).items():
        old_outcome, new_outcome = (
            side[name].outcome if name in side else "not run" for side in (before, after)
        )
        could_not_run = new_outcome == "error" or (new_outcome == "skipped" and check.blame == "kvconform")
        if (
            old_outcome != new_outcome
            and not could_not_run
            and not (new_outcome == "not run" and _is_left_out(check, old, new))
        ):
            cause = after[name].first_line if name in after else ""
            # A check that passed and no longer runs blocks, because nothing shows that it would still pass.
            is_gone = (
                old_outcome == "passed"
                and new_outcome != "xfailed"
                and not _only_lacks_an_estimate(check, new)
            )
            yield Change(
                "check",
                name,
                f"{old_outcome} -> {new_outcome}: {cause}" if cause else f"{old_outcome} -> {new_outcome}",
                # An estimate by an earlier release's rules cannot block. The hits are compared directly.
                blocks=check.blame != "supposed rules" if new_outcome == "failed" else is_gone,
                case=check.case,
                is_fix=old_outcome in ("failed", "xfailed") and new_outcome == "passed",
                is_one_sided=not {old_outcome, new_outcome}.isdisjoint({"not run", "skipped", "error"}),
            )
        elif old_outcome == new_outcome == "failed" and (
            added := [kind for kind in check.failure_kinds if kind not in before[name].failure_kinds]
        ):
            # A failure that both releases have must not hide another that only the new one has.
            detail = f"fails in a way that the old run did not ({'; '.join(added)})"
            yield Change("check", name, detail, blocks=True, case=check.case)
    for name in sorted(set(new.other_failures) - set(old.other_failures)):
        yield Change("check", name, "this test of yours now fails", blocks=True)


def _is_left_out(check: CheckRecord, old: RunRecord, new: RunRecord) -> bool:
    """Return whether the new run lacks a check because it was deselected or a connector was removed."""
    before, after = old.case(check.case), new.case(check.case)
    had_connector, has_connector = (bool(case.layout and case.layout.tiers) for case in (before, after))
    return check.name in new.deselected or bool(after.load and had_connector and not has_connector)


def _only_lacks_an_estimate(check: CheckRecord, new: RunRecord) -> bool:
    """Return whether a check was skipped only because kvconform has no estimate for the release.

    The case's hits are then compared directly with the old run's.
    """
    return check.outcome == "skipped" and check.blame == "no estimate" and new.has_hits(check.case)


def checks_by_name(record: RunRecord) -> dict[str, CheckRecord]:
    """Return a run's checks by name.

    A user's check can have parameters, and so several results under one name. The worst outcome then counts.
    """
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
            "dataset", f"dataset:{name}", sizes or "same sizes, different content", blocks=True, case=name
        )


def rendering_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield a change if the sides turn the same chat requests into different tokens.

    The change blocks unless the new side renders those requests as kvconform does.
    """
    old, new = before.rendering, after.rendering
    if not (old and new and before.dataset == after.dataset):
        return
    if differing := {
        index for index, pair in enumerate(zip(old.hashes, new.hashes, strict=False)) if len(set(pair)) > 1
    }:
        # Both sides agree with kvconform, and so with each other, until either first diverges from it.
        divergences = [
            divergence for divergence in (*old.departures, *new.departures) if divergence.request in differing
        ]
        first = min(
            divergences,
            key=lambda divergence: (divergence.request, divergence.token),
            default=f"request {min(differing)}",
        )
        detail = f"{len(differing)} of {len(new.hashes)} requests are rendered differently, first {first}"
        matches_kvconform = not any(divergence.request in differing for divergence in new.departures)
        yield Change(
            "rendering",
            f"rendering:{name}",
            detail,
            blocks=not matches_kvconform,
            case=name,
            is_fix=matches_kvconform,
        )


def geometry_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield a change if the cache's sizes differ. It never blocks, since any cost shows in the hits."""
    if before.geometry and after.geometry and (found := _differences(before.geometry, after.geometry)):
        yield Change("geometry", f"geometry:{name}", ", ".join(found.values()), blocks=False, case=name)


def hit_changes(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield the changes in a case's hits, and in its modelled times if either record has those."""
    if before.load or after.load:
        return _changes_in_totals(name, before, after)
    return _changes_by_request(name, before, after)


def _changes_by_request(name: str, before: CaseRecord, after: CaseRecord) -> Iterator[Change]:
    """Yield one change for all tiers of a sequential case, since one tier may supply what another lost."""
    details = []
    cost = cost_of(before, after)
    for tier, hits in before.hits_by_tier.items():
        new_hits = after.hits_by_tier.get(tier)
        if detail := _hit_difference(hits.observed, new_hits.observed) if new_hits else "no longer measured":
            details.append(f"in {tier}: {detail}" if tier else detail)
    if not details:
        return
    is_unmeasured = bool(before.hits_by_tier.keys() - after.hits_by_tier.keys())
    old_total, new_total = (sum(case.hits.observed) if case.hits else 0 for case in (before, after))
    yield Change(
        HITS,
        f"{HITS}:{name}",
        "; ".join(details),
        blocks=is_unmeasured or (cost is None and new_total < old_total),
        case=name,
        metric_change=cost.prefill if cost else None,
        is_fix=new_total > old_total,
        is_final=is_unmeasured,
        is_one_sided=is_unmeasured or cost is None,
    )


def _hit_difference(old: list[int], new: list[int]) -> str | None:
    """Describe how two runs' hits per request differ. Return None if they are equal."""
    if len(old) != len(new):
        return f"{sum(old):,} -> {sum(new):,} hit tokens, on different requests"
    difference = np.subtract(new, old)
    if not difference.any():
        return None
    first = int(np.flatnonzero(difference)[0])
    gained, lost = int(difference.clip(min=0).sum()), int(-difference.clip(max=0).sum())
    if gained and lost:
        total = f"{gained:,} hit tokens gained and {lost:,} lost"
    elif gained:
        total = f"{gained:,} hit tokens gained"
    else:
        total = f"{lost:,} hit tokens lost"
    return f"{total}, starting at request {first} ({old[first]:,} -> {new[first]:,})"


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
    yield from (
        change
        for change in cost_changes(name, cost)
        if change.metric_change and not change.metric_change.is_exact
    )


def cost_changes(name: str, cost: Cost) -> Iterator[Change]:
    """Yield a change for each metric of a cost, whether or not that metric moved."""
    metric_changes = {HITS: cost.prefill}
    if cost.load:
        metric_changes |= {GPU_TIME: cost.load.gpu_time, TTFT: cost.load.ttft}
    for kind, metric_change in metric_changes.items():
        detail = f"{metric_name(kind, cost)}: {metric_change_text(metric_change)}"
        is_overload = kind == TTFT and cost.load is not None and cost.load.becomes_overloaded
        if is_overload:
            detail = "only the new side is overloaded: its queue grows for as long as requests arrive"
        yield Change(
            kind,
            f"{kind}:{name}",
            detail,
            is_overload,
            name,
            metric_change,
            is_fix=metric_change.interval()[1] < 0,
        )


def metric_name(kind: str, cost: Cost) -> str:
    """Return the name of the metric that a kind of change measures, for use in a sentence."""
    if kind == TTFT and cost.load and cost.load.was_overloaded:
        return "modelled time to finish the traffic"
    return {HITS: "prefill tokens", GPU_TIME: "modelled GPU time", TTFT: "modelled TTFT p90"}[kind]


def why_latency_does_not_compare(name: str, old: RunRecord, new: RunRecord) -> str | None:
    old_latency, new_latency = old.case(name).latency, new.case(name).latency
    assert old_latency
    assert new_latency
    reasons = {
        "only one run had real weights": old_latency.weightless != new_latency.weightless,
        "the machines differ": old.machine != new.machine,
        "the speed-ups differ": old_latency.speedup != new_latency.speedup,
        "the datasets differ": old.case(name).dataset != new.case(name).dataset,
        "the client fell behind": old_latency.client_fell_behind or new_latency.client_fell_behind,
        "there are too few requests to measure the noise": len(new_latency.samples.e2e_ms) < _MIN_SAMPLES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def latency_changes(name: str, before: LatencyMetrics, after: LatencyMetrics) -> Iterator[Change]:
    """Yield a change for each median latency that moved by more than 10% and more than the noise.

    The noise is the range of the medians of a run's four quarters, summed over both runs.
    """
    for metric in LATENCIES:
        runs = [np.array(side.samples_of(metric)) for side in (before, after)]
        if min(map(len, runs)) < _MIN_SAMPLES:
            continue
        old_median, new_median = (float(np.median(samples)) for samples in runs)
        noise = sum(
            float(np.ptp([np.median(part) for part in np.array_split(samples, _NOISE_BATCHES)]))
            for samples in runs
        )
        if abs(new_median - old_median) > max(noise, _MIN_LATENCY_CHANGE * old_median):
            medians = f"{old_median:.2f} -> {new_median:.2f}"
            detail = f"{metric} p50 {medians} (noise {noise:.2f}), {after.label}"
            yield Change("latency", f"latency:{name}", detail, blocks=False, case=name)
