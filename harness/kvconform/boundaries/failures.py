"""Describes the findings of a boundary sweep, and shrinks the first of them to its fewest requests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path

from kvconform.boundaries.rules import Finding, Rule, path_name
from kvconform.boundaries.sweep import BoundarySweep
from kvconform.boundaries.trials import CachePath, Role, Trial
from kvconform.cases.case import Case
from kvconform.cases.shrunk_files import ShrunkCase, write_shrunk_case
from kvconform.engines.simulator import Simulator
from kvconform.errors import CheckFailure, Unsupported
from kvconform.layout import Layout
from kvconform.load import Load
from kvconform.support import limits
from kvconform.support.wording import count_text, join_first
from kvconform.traces.trace import Request, Trace, build_trace

_KINDS_SHOWN = _LENGTHS_SHOWN = 5
Rerun = Callable[[Sequence[Trial]], BoundarySweep]
"""A function that runs trials on cold caches."""
Shrink = Callable[[Finding, Rule], tuple[Trial, Path] | None]
"""A function that returns the smallest trial that shows a finding with its case file, if it finds one."""


def require_rules(case: Case, sweep: BoundarySweep, shrink: Shrink, *rules: Rule) -> None:
    """Raise `CheckFailure` if the sweep violates a rule, or `Unsupported` if some trials were never sent."""
    if found := [(finding, rule) for rule in rules for finding in rule(sweep)]:
        findings = [finding for finding, _ in found]
        lines = [describe_findings(findings, sweep.layout)]
        if findings[0].trial and (shrunk := shrink(*found[0])):
            trial, path = shrunk
            size = count_text(len(trial.requests), "request")
            lines += [steps_of(trial, sweep.layout), f"Smallest case that reproduces this ({size}): {path}"]
        elif findings[0].trial:
            lines.append(steps_of(findings[0].trial, sweep.layout))
        raise CheckFailure(f"{case.id}, " + "\n".join(lines), {finding.kind for finding in findings})
    if sweep.unsent:
        raise Unsupported(
            f"the engine crashed or stalled before {count_text(sweep.unsent, 'trial')} of the boundary sweep "
            "could be sent. See the failure of test_requests_end_at_every_boundary."
        )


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
    if trial.path is CachePath.TIER and layout.prefix_caching:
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
    alone = [(first,)] if finding.position is None else []
    for requests in dict.fromkeys([*alone, *pairs, (first, *later)]):
        candidate = replace(trial, requests=requests)
        if any(
            found.trial == candidate for found in rule(rerun([*_compared_with(candidate, sweep), candidate]))
        ):
            return candidate
    return None


def _compared_with(trial: Trial, sweep: BoundarySweep) -> list[Trial]:
    """Return the same trial in the GPU's cache, if this is a tier's trial and there is such a cache."""
    if trial.path is CachePath.GPU or not sweep.layout.prefix_caching:
        return []
    return [replace(trial, path=CachePath.GPU)]


def save_trial(trial: Trial, case: Case, simulator: Simulator, folder: Path) -> Path:
    """Write a trial of a `sweep_case` as a case file, whose deployment fails the same sweep again."""
    assert case.load
    load = Load(users=1, think_s=case.load.think_s, prefill_replicas=case.load.prefill_replicas)
    description = f"{simulator.name} fails the boundary sweep. {steps_of(trial, simulator.layout)}"
    shrunk = ShrunkCase(_as_a_case_trace(trial), simulator.started_as)
    return write_shrunk_case(folder, shrunk, replace(case, load=load), description, None)


def _as_a_case_trace(trial: Trial) -> Trace:
    """Return a trial's requests as a trace for a case file, with the prefix in the fewest blocks."""
    size = ceil(trial.boundary.tokens / ceil(trial.boundary.tokens / limits.BLOCK_TOKENS))
    requests = [
        Request(0, one.length, one.output, block_ids=list(range(ceil(one.prefix / size))), session=0)
        for one in trial.requests
    ]
    return build_trace(requests, size)
