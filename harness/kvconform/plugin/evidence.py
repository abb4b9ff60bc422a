"""What a check's fixtures hold, as parts of the run record. No fixture writes to the record itself."""

import functools
from collections.abc import Mapping
from typing import Any

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.workload import Workload
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.layout import Layout
from kvconform.estimates.tiers import IDEAL_BLOCK_SIZE, Estimate
from kvconform.plugin.privacy import storable
from kvconform.plugin.subjects import Subject, profile_of
from kvconform.plugin.suite import Suite
from kvconform.records.record import CaseRecord, Dataset, Geometry, Hits, ModelRecord, Served
from kvconform.targets.needs import why_hits_are_unknown
from kvconform.targets.observation import Observation
from kvconform.targets.target import Target
from kvconform.traces.trace import Trace

Fixtures = Mapping[str, Any]
"""Those of one test that were set up, by name."""


def model_evidence(subject: Subject, fixtures: Fixtures, suite: Suite) -> ModelRecord | None:
    if not fixtures.keys() & {"kv_tokenizer", "kv_folder", "kv_server", "kv_probe_target"}:
        # Named all the same, so that a probe whose server did not start is not taken for a case.
        return None if isinstance(subject, Case) else ModelRecord()
    tokenizer = suite.tokenizer(profile_of(subject))
    return ModelRecord(
        tokenizer.fingerprint, storable(tokenizer.origin, suite), fixtures.get("kv_behaviours", {})
    )


def case_evidence(case: Case, fixtures: Fixtures, suite: Suite) -> CaseRecord:
    folder, target, replay = (fixtures.get(name) for name in ("kv_folder", "kv_server", "kv_replay"))
    hits = (
        _hits(target, fixtures["kv_pass"], fixtures["kv_estimate"])
        if target and {"kv_pass", "kv_estimate"} <= fixtures.keys()
        else {}
    )
    return CaseRecord(
        model=case.profile.name,
        dataset=folder and _dataset(folder, suite.workload(case)),
        deployment=target and _served(case, target, suite),
        layout=target and target.layout,
        geometry=target and _geometry(target.layout),
        ideal_hit_tokens=_ideal_hit_tokens(suite.workload(case).trace) if hits else None,
        hits=hits.get("all"),
        local_hits=hits.get("local"),
        external_hits=hits.get("external"),
        rendering=fixtures.get("kv_rendering"),
        latency=replay and replay.figures,
    )


@functools.cache  # each check of a case asks
def _ideal_hit_tokens(trace: Trace) -> int:
    return int(ideal_hits(trace, IDEAL_BLOCK_SIZE, with_replies=True).sum())


def _dataset(folder: CaseFolder, workload: Workload) -> Dataset:
    trace = workload.trace
    return Dataset(
        len(trace), workload.dropped, int(trace.input_lengths.sum()), folder.manifest["private_jsonl_sha256"]
    )


def _served(case: Case, target: Target, suite: Suite) -> Served:
    notes = [*case.deployment.notes, *target.notes]
    if case.deployment.flags and not target.is_ours:
        notes.append("A running server has its own flags, so the case's are not applied.")
    rules = suite.options.assume_rules or case.assumed_rules or target.version
    return Served(list(target.flags), notes, dict(target.settings), rules, list(target.hooks))


def _geometry(layout: Layout) -> Geometry:
    assert layout.num_blocks
    assert layout.max_model_len
    chunks = (layout.tiers[0].num_chunks, layout.tiers[0].chunk_size) if layout.tiers else (None, None)
    return Geometry(
        layout.block_size, layout.num_blocks, layout.prefix_caching, layout.max_model_len, *chunks
    )


def _hits(target: Target, observed: Observation, expected: object) -> dict[str, Hits]:
    if why_hits_are_unknown(target, observed):
        return {}
    in_all, local, external = (
        (expected.per_request, expected.local, expected.external)
        if isinstance(expected, Estimate)
        else [None] * 3
    )
    hits = {"all": Hits(in_all, observed.per_request)}
    if target.tiers and observed.reports_tiers:
        hits |= {"local": Hits(local, observed.local), "external": Hits(external, observed.external)}
    return hits
