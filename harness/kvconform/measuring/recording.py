"""What has been measured so far, as a case's part of the run record. It sends nothing."""

import hashlib

import numpy as np
from msgspec.structs import replace

from kvconform import errors
from kvconform.cases.prepared import PreparedCase
from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.production import compare_prompts
from kvconform.flags.masking import masked_variables
from kvconform.layout import Layout
from kvconform.measuring.evidence import Evidence
from kvconform.measuring.observation import Observation, ObservationPart
from kvconform.records.record import (
    CacheSizes,
    CaseRecord,
    Cause,
    DatasetRecord,
    DeploymentRecord,
    Hits,
    Unmeasured,
)
from kvconform.traces.trace import Ints, Trace

# The first that matches holds, since some of these errors are subclasses of later ones.
_CAUSES: tuple[tuple[tuple[type[Exception], ...], Cause], ...] = (
    ((errors.Unsupported, errors.UnavailableError), "unsupported"),
    ((errors.ReleaseFailure, errors.SetupFailure), "release"),
    ((errors.HarnessFailure,), "kvconform"),
    ((errors.EngineError, errors.Inconclusive, errors.InputError), "error"),
)


def dataset_record(prepared: PreparedCase) -> CaseRecord:
    trace = prepared.trace
    digest = prepared.folder.manifest["private_jsonl_sha256"] if prepared.folder else _digest(trace)
    dataset = DatasetRecord(len(trace), prepared.workload.dropped, int(trace.input_lengths.sum()), digest)
    case = prepared.case
    return CaseRecord(
        case.profile.name, dataset, logged_prompts=compare_prompts(trace), is_advisory=case.is_advisory
    )


def _digest(trace: Trace) -> str:
    """Of all that a load takes from it."""
    parts = [trace.arrivals, trace.input_lengths, trace.output_lengths, trace.sessions, trace.nodes]
    parts += [trace.tokens.replies] if trace.tokens else []
    return hashlib.sha256(b"".join(np.asarray(part, "<f8").tobytes() for part in parts)).hexdigest()


def case_record(evidence: Evidence) -> CaseRecord:
    """Return what has been measured of a case: its hits, or else the reason why it has none."""
    case, layout = evidence.prepared.case, evidence.description.layout
    record = replace(
        dataset_record(evidence.prepared),
        deployment=_deployment(evidence),
        layout=layout,
        geometry=_geometry(layout),
        is_hostile=case.has_injected_faults,
        unmeasured=_why_no_hits(evidence),
    )
    # A request has no single hit once it is aborted, or once the cache is reset under it.
    if evidence.observations and not (record.unmeasured or case.has_injected_faults):
        observed = evidence.observations[0]
        hits, ideal = list(observed.counted_hits.values()), ideal_hits_of(observed, evidence.trace)
        record = replace(record, hits=Hits(None, hits), ideal_hit_tokens=int(ideal.sum()))
        if observed.found_in_tier:
            local, external = Hits(None, observed.local), Hits(None, observed.found_in_tier)
            record = replace(record, local_hits=local, external_hits=external)
    return evidence.with_own_measurements(record)


def ideal_hits_of(observed: Observation, trace: Trace) -> Ints:
    """Return what an unbounded cache gives each request that counts."""
    sent = np.sort([request.index for request in observed.requests])
    block_size = min(IDEAL_BLOCK_SIZE, observed.layout.block_size)
    ideal = ideal_hits(trace.select(sent), block_size, with_replies=True)
    return ideal[np.isin(sent, list(observed.counted_hits))]


def _why_no_hits(evidence: Evidence) -> Unmeasured | None:
    if evidence.failure:
        return unmeasured_by(evidence.failure)
    if not evidence.observations:
        return None
    if (last := evidence.observations[-1]).fault:
        return Unmeasured("release", f"{last.run_name}: {last.fault}")
    reason = evidence.observations[0].unmeasured.get(ObservationPart.HITS)
    return unmeasured_by(reason) if reason else None


def unmeasured_by(error: Exception) -> Unmeasured:
    """Return an error as the stored reason why a case has no hits."""
    for kinds, cause in _CAUSES:
        if isinstance(error, kinds):
            return Unmeasured(cause, str(error).partition("\n")[0])
    # The words of any other error could quote a prompt.
    return Unmeasured("kvconform", f"{type(error).__name__}; the terminal has the traceback")


def _deployment(evidence: Evidence) -> DeploymentRecord:
    told, served = evidence.description, evidence.started_as
    notes = [*evidence.prepared.case.deployment.notes, *told.notes]
    record = DeploymentRecord(told.flags, notes, told.settings, evidence.rules, told.hooks)
    if not served:
        return record
    return replace(
        record,
        env=masked_variables(served.env),
        uncovered=list(served.uncovered),
        stated=dict(served.stated),
        overridden=sorted(served.overridden),
    )


def _geometry(layout: Layout) -> CacheSizes:
    assert layout.num_blocks
    assert layout.max_model_len
    chunks = (layout.tiers[0].num_chunks, layout.tiers[0].chunk_size) if layout.tiers else (None, None)
    return CacheSizes(
        layout.block_size, layout.num_blocks, layout.prefix_caching, layout.max_model_len, *chunks
    )
