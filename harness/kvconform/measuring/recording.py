"""What has been measured so far, as a case's part of the run record. It sends nothing."""

from msgspec.structs import replace

from kvconform.cases.prepared import Prepared
from kvconform.layout import Layout
from kvconform.measuring.evidence import Evidence
from kvconform.measuring.needs import why_hits_are_unknown
from kvconform.records.record import CaseRecord, Dataset, Geometry, Hits, Served


def dataset_record(prepared: Prepared) -> CaseRecord:
    assert prepared.folder
    trace, digest = prepared.trace, prepared.folder.manifest["private_jsonl_sha256"]
    dataset = Dataset(len(trace), prepared.workload.dropped, int(trace.input_lengths.sum()), digest)
    return CaseRecord(prepared.case.profile.name, dataset)


def case_record(evidence: Evidence) -> CaseRecord:
    target, measured = evidence.target, evidence.measured
    record = replace(
        dataset_record(evidence.prepared),
        deployment=_served(evidence),
        layout=target.layout,
        geometry=_geometry(target.layout),
        rendering=measured.get("rendering"),
        latency=evidence.replay().figures if "replay" in measured else None,
    )
    if "in_turn" not in measured or why_hits_are_unknown(target, observed := evidence.in_turn()):
        return record
    expected = measured.get("expected")
    hits = Hits(expected and expected.per_request, observed.per_request)
    record = replace(record, ideal_hit_tokens=evidence.ideal_hit_tokens(), hits=hits)
    if not (target.tier and observed.reports_tiers):
        return record
    return replace(
        record,
        local_hits=Hits(expected and expected.local, observed.local),
        external_hits=Hits(expected and expected.external, observed.external),
    )


def _served(evidence: Evidence) -> Served:
    target, asked = evidence.target, evidence.prepared.case.deployment
    notes = [*asked.notes, *target.notes]
    if asked.flags and not target.is_ours:
        notes.append("A running server has its own flags, so the case's are not applied.")
    return Served(list(target.flags), notes, dict(target.settings), evidence.rules, list(target.hooks))


def _geometry(layout: Layout) -> Geometry:
    assert layout.num_blocks
    assert layout.max_model_len
    chunks = (layout.tiers[0].num_chunks, layout.tiers[0].chunk_size) if layout.tiers else (None, None)
    return Geometry(
        layout.block_size, layout.num_blocks, layout.prefix_caching, layout.max_model_len, *chunks
    )
