"""What changed between two run records, and whether it blocks an upgrade."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kvconform.errors import InputError
from kvconform.records.figures import LATENCIES, timing_label
from kvconform.support.documents import Document, suggestion

_BATCHES = 4
_FEWEST_IN_BATCH = 3
_SMALLEST_LATENCY_CHANGE = 0.1
_BAD_OUTCOMES = ("failed", "error")
BEHAVIOURS = (
    "default_block_size",
    "freeing_rule",
    "last_token_rule",
    "details_without_hit",
    "over_long_request",
    "reset_reply",
    "metric_names",
    "counters_recount_waiting",
)


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    """What `--accept` takes."""
    detail: str
    blocks: bool
    accepted: bool = False


@dataclass(frozen=True)
class Comparison:
    old: Document
    new: Document
    changes: list[Change]
    notes: list[str]

    @property
    def blocking(self) -> list[Change]:
        return [change for change in self.changes if change.blocks and not change.accepted]


def compare(old: Document, new: Document, accepted: list[str]) -> Comparison:
    _refuse_unlike(old, new)
    notes = list(new["notes"])
    changes = [*_model_changes(old, new, notes), *_check_changes(old, new)]
    for name in sorted(_case_ids(new)):
        before, after = old["cases"].get(name, {}), new["cases"].get(name, {})
        changes += _dataset_changes(name, before, after)
        changes += _hit_changes(name, before, after)
        if "latency" in before and "latency" in after:
            if reason := _why_latency_differs(old, new, before, after):
                notes.append(f"{name}: latency is not compared, as {reason}.")
            else:
                changes += _latency_changes(name, before["latency"], after["latency"])

    known = [*BEHAVIOURS, *(change.name for change in changes)]
    known += [f"{kind}:{name}" for kind in ("hits", "dataset") for name in _case_ids(new)]
    known += [f"tokenizer:{model}" for model in new["models"]] + [
        _check_name(check) for check in new["checks"]
    ]
    for name in accepted:
        if name not in known:
            raise InputError(
                f"--accept {name}: nothing has this name. "
                f"{suggestion(name, known[: len(BEHAVIOURS) + len(changes)])}"
            )
    changes = [replace(change, accepted=change.name in accepted) for change in changes]
    return Comparison(
        old, new, sorted(changes, key=lambda change: not change.blocks or change.accepted), notes
    )


def _case_ids(record: Document) -> set[str]:
    return ({check["case"] for check in record["checks"]} - set(record["models"])) | set(record["cases"])


def _refuse_unlike(old: Document, new: Document) -> None:
    for side, record in (("old", old), ("new", new)):
        if not (record["complete"] and record["checks"]):
            raise InputError(f"the {side} run was cut short or checked nothing, so it cannot be compared")
    if (old["target"] == "none") != (new["target"] == "none"):
        raise InputError("only one of the runs had an engine, so they cannot be compared")
    for what, before, after in (
        ("models", set(old["models"]), set(new["models"])),
        ("cases", _case_ids(old), _case_ids(new)),
    ):
        if before != after:
            only = [
                f"only the {side} run has {', '.join(sorted(names))}"
                for side, names in (("old", before - after), ("new", after - before))
                if names
            ]
            raise InputError(
                f"the records are of different {what}: {'; '.join(only)}. "
                "Run both with the same cases and -k."
            )


def _model_changes(old: Document, new: Document, notes: list[str]) -> Iterator[Change]:
    seen = set()
    for model, before in old["models"].items():
        after = new["models"][model]
        if before.get("fingerprint") != after.get("fingerprint"):
            prints = (side.get("fingerprint", "none")[:12] for side in (before, after))
            yield Change(
                "tokenizer", f"tokenizer:{model}", "fingerprint {} -> {}".format(*prints), blocks=True
            )
        behaviours = before.get("behaviours", {}), after.get("behaviours", {})
        for name in dict.fromkeys([*BEHAVIOURS, *behaviours[0], *behaviours[1]]):
            was, now = (side.get(name) for side in behaviours)
            if was == now or (name, was, now) in seen:
                continue
            seen.add((name, was, now))
            if was is None:
                notes.append(f"{name} was not observed in the old run. It is now: {now}.")
            else:
                yield Change(
                    "behaviour", name, f"{was} -> {'not observed' if now is None else now}", blocks=True
                )


def _check_name(check: Document) -> str:
    return f"{check['check']}[{check['case']}]"


def _check_changes(old: Document, new: Document) -> Iterator[Change]:
    before, after = ({_check_name(check): check for check in record["checks"]} for record in (old, new))
    for name in before | after:
        was, now = (side[name]["outcome"] if name in side else "not run" for side in (before, after))
        if was != now:
            cause = after[name]["message"].partition("\n")[0] if name in after else ""
            # A check that passed and is no longer made vouches for nothing.
            blocks = now in _BAD_OUTCOMES or (was == "passed" and now != "xfailed")
            yield Change("check", name, f"{was} -> {now}: {cause}" if cause else f"{was} -> {now}", blocks)


def _dataset_changes(name: str, before: Document, after: Document) -> Iterator[Change]:
    was, now = before.get("dataset"), after.get("dataset")
    if was and now and was != now:
        figures = [
            f"{key} {was[key]} -> {now[key]}" for key in was if key != "sha256" and was[key] != now[key]
        ]
        yield Change(
            "dataset", f"dataset:{name}", ", ".join(figures) or "same sizes, other content", blocks=True
        )


def _hit_changes(name: str, before: Document, after: Document) -> Iterator[Change]:
    if "hits" in before and "hits" not in after:
        yield Change("hits", f"hits:{name}", "no longer measured", blocks=True)
    for kind, tier in (("hits", ""), ("external_hits", "in LMCache: ")):
        if kind not in before or kind not in after:
            continue
        was, now = np.array(before[kind]["observed"]), np.array(after[kind]["observed"])
        if len(was) != len(now):
            yield Change(
                "hits",
                f"hits:{name}",
                f"{tier}{was.sum():,} -> {now.sum():,} tokens, on other requests",
                bool(now.sum() < was.sum()),
            )
        elif (difference := now - was).any():
            first = int(np.flatnonzero(difference)[0])
            gained, lost = int(difference.clip(min=0).sum()), int(-difference.clip(max=0).sum())
            detail = (
                f"{tier}{gained:,} tokens gained, {lost:,} lost; "
                f"first at request {first} ({was[first]} -> {now[first]})"
            )
            yield Change("hits", f"hits:{name}", detail, blocks=lost > 0)


def _why_latency_differs(old: Document, new: Document, before: Document, after: Document) -> str | None:
    was, now = before["latency"], after["latency"]
    reasons = {
        "only one run had real weights": was["weightless"] != now["weightless"],
        "the machines differ": old["machine"] != new["machine"],
        "the speed-ups differ": was["speedup"] != now["speedup"],
        "the datasets differ": before.get("dataset") != after.get("dataset"),
        "the client fell behind": was["client_fell_behind"] or now["client_fell_behind"],
        "it has too few requests to measure the noise": len(now["samples"]["e2e_ms"])
        < _BATCHES * _FEWEST_IN_BATCH,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _latency_changes(name: str, before: Document, after: Document) -> Iterator[Change]:
    """The noise is how far the median wanders from one part of a run to the next."""
    for metric in LATENCIES:
        runs = [np.array(side["samples"][metric]) for side in (before, after)]
        if min(map(len, runs)) < _BATCHES * _FEWEST_IN_BATCH:
            continue
        was, now = (float(np.median(samples)) for samples in runs)
        noise = sum(
            float(np.ptp([np.median(part) for part in np.array_split(samples, _BATCHES)])) for samples in runs
        )
        if abs(now - was) > max(noise, _SMALLEST_LATENCY_CHANGE * was):
            detail = f"{metric} p50 {was:.2f} -> {now:.2f} (noise {noise:.2f}), {timing_label(after)}"
            yield Change("latency", f"latency:{name}", detail, blocks=False)
