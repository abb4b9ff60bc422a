"""Describes the findings of a boundary sweep, and shrinks the first of them to its fewest requests."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvconform.boundaries.rules import Finding, Rule, path_name
from kvconform.boundaries.sweep import BoundarySweep
from kvconform.boundaries.trials import Path, Role, Trial
from kvconform.layout import Layout
from kvconform.support.wording import join_first
from kvconform.traces.trace import Request, Trace, build_trace

_KINDS_SHOWN = _LENGTHS_SHOWN = 5
Rerun = Callable[[Sequence[Trial]], BoundarySweep]
"""A function that runs trials on cold caches."""


def describe_findings(findings: Sequence[Finding], layout: Layout) -> str:
    """Return a line for the first finding of each kind, and then the other lengths that failed."""
    first_of_kind: dict[str, Finding] = {}
    for finding in findings:
        first_of_kind.setdefault(finding.kind, finding)
    lines = [_describe(finding, layout) for finding in list(first_of_kind.values())[:_KINDS_SHOWN]]
    lengths = sorted({finding.trial.boundary.tokens for finding in findings if finding.trial})
    if len(lengths) > 1:
        listed = join_first([f"{length:,}" for length in lengths], _LENGTHS_SHOWN)
        lines.append(f"The lengths that fail are {listed}.")
    return "\n".join(lines)


def _describe(finding: Finding, layout: Layout) -> str:
    if not (trial := finding.trial):
        return f"over the whole boundary sweep: {finding.problem}"
    length = f"{trial.boundary.tokens:,} tokens ({trial.boundary.description})"
    return f"at {length}, through {path_name(trial.path, layout)}: {finding.problem}"


def steps_of(trial: Trial, layout: Layout) -> str:
    """Say how to repeat a trial by hand."""
    first, *later = trial.requests
    steps = [f"Send a prompt of {first.length:,} tokens"]
    if trial.path is Path.TIER and layout.prefix_caching:
        steps.append("POST /reset_prefix_cache")
    for request in later:
        steps.append(
            {
                Role.REPEAT: "send the first prompt again",
                Role.EXTENSION: f"send it with {request.ending:,} more tokens",
                Role.START: f"send its first {request.prefix:,} tokens",
                Role.BRANCH: f"send its first {request.prefix:,} tokens with {request.ending:,} new ones",
            }[request.role]
        )
    return ", then ".join(steps) + "."


def smallest_trial(finding: Finding, rule: Rule, sweep: BoundarySweep, rerun: Rerun) -> Trial | None:
    """Return the fewest requests of a finding's trial that violate the rule on cold caches, if any do."""
    trial = finding.trial
    assert trial
    first, *later = trial.requests[: None if finding.position is None else finding.position + 1]
    # A third branch has a bound only because of the second.
    pairs = [(first, request) for request in later if len(later) > 1 and request.role is not Role.BRANCH]
    for requests in dict.fromkeys([*pairs, (first, *later)]):
        candidate = replace(trial, requests=requests)
        if any(
            found.trial == candidate for found in rule(rerun([*_compared_with(candidate, sweep), candidate]))
        ):
            return candidate
    return None


def _compared_with(trial: Trial, sweep: BoundarySweep) -> list[Trial]:
    """Return the same trial in the GPU's cache, if this is a tier's trial and there is such a cache."""
    if trial.path is Path.GPU or not sweep.layout.prefix_caching:
        return []
    return [replace(trial, path=Path.GPU)]


def as_a_case_trace(trial: Trial) -> Trace:
    """Return a trial's requests as a trace that a case file can hold, in which the prefix is one block."""
    size = trial.boundary.tokens
    requests = [
        Request(0, request.length, request.output, block_ids=[0], session=0) for request in trial.requests
    ]
    return build_trace(requests, size)
