"""Turns what has been measured of a case into its part of the run record, without sending any request."""

import hashlib

import numpy as np
from msgspec.structs import replace

from kvconform import errors
from kvconform.cases.prepared import PreparedCase
from kvconform.estimates.estimate import IDEAL_BLOCK_SIZE
from kvconform.estimates.ideal import ideal_hits
from kvconform.estimates.production import compare_prompts
from kvconform.flags.masking import mask_variables
from kvconform.layout import Layout
from kvconform.measuring.attribution import attribute_misses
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

# The first matching entry wins, because some of these errors are subclasses of later ones.
_CAUSES: tuple[tuple[tuple[type[Exception], ...], Cause], ...] = (
    ((errors.Unsupported, errors.UnavailableError), "unsupported"),
    ((errors.ReleaseFailure, errors.SetupFailure), "release"),
    ((errors.HarnessFailure,), "kvconform"),
    ((errors.EngineError, errors.Inconclusive, errors.InputError), "error"),
)


def dataset_record(prepared: PreparedCase) -> CaseRecord:
    """Return a case's record with only the facts about its dataset, which need no engine."""
    trace = prepared.trace
    digest = prepared.folder.manifest["private_jsonl_sha256"] if prepared.folder else _digest(trace)
    dataset = DatasetRecord(len(trace), prepared.workload.dropped, int(trace.input_lengths.sum()), digest)
    case = prepared.case
    return CaseRecord(
        case.profile.name, dataset, logged_prompts=compare_prompts(trace), is_advisory=case.is_advisory
    )


def _digest(trace: Trace) -> str:
    """Return a SHA-256 digest of all parts of a trace that a simulated load uses."""
    parts = [trace.arrivals, trace.input_lengths, trace.output_lengths, trace.sessions, trace.nodes]
    if trace.tokens:
        parts.append(trace.tokens.replies)
    return hashlib.sha256(b"".join(np.asarray(part, "<f8").tobytes() for part in parts)).hexdigest()


def case_record(evidence: Evidence) -> CaseRecord:
    """Return the record of a case with its measured hits, or with the reason why it has none."""
    case = evidence.prepared.case
    layout = evidence.description.layout
    record = replace(
        dataset_record(evidence.prepared),
        deployment=_deployment_record(evidence),
        layout=layout,
        geometry=_cache_sizes(layout),
        is_hostile=case.has_injected_faults,
        unmeasured=_why_no_hits(evidence),
    )
    # Fault injection records no hits, because an abort or a cache reset leaves a request with no single hit.
    if evidence.observations and not (record.unmeasured or case.has_injected_faults):
        observed = evidence.observations[0]
        hits = list(observed.counted_hits.values())
        ideal = ideal_hits_of(observed, evidence.trace)
        record = replace(
            record,
            hits=Hits(None, hits),
            ideal_hit_tokens=int(ideal.sum()),
            misses=attribute_misses(observed),
        )
        if observed.found_in_tier:
            local = Hits(None, observed.local)
            external = Hits(None, observed.found_in_tier)
            record = replace(record, local_hits=local, external_hits=external)
    return evidence.with_driver_measurements(record)


def ideal_hits_of(observed: Observation, trace: Trace) -> Ints:
    """Return the hit that an unbounded cache would give each request after the warm-up."""
    sent_indices = np.sort([request.index for request in observed.requests])
    block_size = min(IDEAL_BLOCK_SIZE, observed.layout.block_size)
    ideal = ideal_hits(trace.select(sent_indices), block_size, with_replies=True)
    return ideal[np.isin(sent_indices, list(observed.counted_hits))]


def _why_no_hits(evidence: Evidence) -> Unmeasured | None:
    if evidence.failure:
        return unmeasured_from_error(evidence.failure)
    if not evidence.observations:
        return None
    last = evidence.observations[-1]
    if last.fault:
        return Unmeasured("release", f"{last.run_name}: {last.fault}")
    reason = evidence.observations[0].unmeasured.get(ObservationPart.HITS)
    return unmeasured_from_error(reason) if reason else None


def unmeasured_from_error(error: Exception) -> Unmeasured:
    """Convert an error into the stored reason why a case has no hits. Only its first line is kept."""
    for kinds, cause in _CAUSES:
        if isinstance(error, kinds):
            return Unmeasured(cause, str(error).partition("\n")[0])
    # The message of any other error could quote a prompt, so only its type is stored.
    return Unmeasured("kvconform", f"{type(error).__name__} was raised; see the traceback in the terminal")


def _deployment_record(evidence: Evidence) -> DeploymentRecord:
    description = evidence.description
    deployment = evidence.started_as
    prepared = evidence.prepared
    notes = [*prepared.case.deployment.notes, *prepared.workload.notes, *description.notes]
    record = DeploymentRecord(
        description.flags, notes, description.settings, evidence.rules, description.hooks
    )
    if not deployment:
        return record
    return replace(
        record,
        env=mask_variables(deployment.env),
        uncovered=list(deployment.uncovered),
        stated=dict(deployment.setting_hashes),
        overridden=sorted(deployment.overridden),
    )


def _cache_sizes(layout: Layout) -> CacheSizes:
    assert layout.num_blocks
    assert layout.max_model_len
    chunks = (layout.tiers[0].num_chunks, layout.tiers[0].chunk_size) if layout.tiers else (None, None)
    return CacheSizes(
        layout.block_size, layout.num_blocks, layout.prefix_caching, layout.max_model_len, *chunks
    )
