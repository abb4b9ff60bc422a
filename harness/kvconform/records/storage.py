"""Reading and writing run records, with migrations from earlier versions of the format."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kvconform.errors import InputError
from kvconform.records.record import SCHEMA, CheckRecord, RunRecord, Unmeasured
from kvconform.records.verdict import with_verdict
from kvconform.support.documents import Document, convert_document, json_text, read_json, validate_document

_V3_UNCOVERED_NAMES = {"LMCache's split of prefill and decode": "LMCache's P/D disaggregation"}
# Version 1 does not store whether a check is live or compares hits, so that follows from the check's name.
# These lists are those of the release that wrote version 1, and never change.
_V1_COMPARES_HITS = """
test_hits_equal_the_estimate test_nothing_hits test_log_agrees_with_usage test_counters_agree_with_usage
test_usage_reports_a_repeat test_salts_isolate test_reset_empties_the_cache
test_concurrent_hits_stay_within_bounds test_external_hits_equal_the_estimate
test_local_hits_equal_the_estimate test_cached_tokens_equal_the_estimate
test_vllm_counters_agree_with_both_tiers test_salts_isolate_in_lmcache test_hits_survive_a_vllm_restart
test_dataset_from_the_lookup_log_hits_the_same
"""
_V1_OTHER_LIVE = """
test_server_tokenizes_as_we_do test_token_counts_equal_the_case test_behaviours_are_observed
test_preempted_requests_complete test_usage_counts_only_first_starts test_counters_count_each_request_once
test_replay_completes test_latency_is_within_budget test_lmcache_counters_agree_with_its_hits
test_loaded_kv_is_the_stored_kv test_lookup_log_has_the_cases_sharing
"""


def record_text(record: RunRecord) -> str:
    return json_text(msgspec.to_builtins(record))


def load_record(path: Path) -> RunRecord:
    return record_in(read_json(path), path)


def record_in(document: Any, path: Path) -> RunRecord:
    """Return the record that a JSON document holds, migrated from whichever version wrote it."""
    name = document.get("schema") if isinstance(document, dict) else None
    if name == "kvconform-run-v1":
        old = convert_document(_from_v1(validate_document(document, "run-record-v1", path)), RunRecord, path)
        return with_verdict(_from_v3(old))
    if name == "kvconform-run-v2":
        return _from_v3(_from_v2(convert_document(document, RunRecord, path)))
    if name == "kvconform-run-v3":
        return _from_v3(convert_document(document, RunRecord, path))
    if name == SCHEMA:
        return convert_document(document, RunRecord, path)
    if isinstance(name, str) and name.startswith("kvconform-run-"):
        raise InputError(f"{path}: this kvconform reads {SCHEMA!r}, not {name!r}. A newer one may read it.")
    raise InputError(f"{path}: not a run record. --run-record writes one.")


def _from_v3(record: RunRecord) -> RunRecord:
    """Add the reason why each case has no hits, which records up to version 3 imply only by their checks."""
    record = _with_current_names(record)
    cases = dict(record.cases)
    for name in sorted(record.case_ids):
        checks = [check for check in record.checks if check.case == name]
        case = record.case(name)
        is_measured = record.has_hits(name) or case.is_hostile
        if not is_measured and (reason := _reason_in(checks, record.target != "none")):
            cases[name] = replace(case, unmeasured=reason)
    return replace(record, cases=cases)


def _with_current_names(record: RunRecord) -> RunRecord:
    """Rename the parts that were not covered, so that a comparison with a new record lists each part once."""
    cases = dict(record.cases)
    for name, case in record.cases.items():
        if case.deployment:
            uncovered = [_V3_UNCOVERED_NAMES.get(part, part) for part in case.deployment.uncovered]
            cases[name] = replace(case, deployment=replace(case.deployment, uncovered=uncovered))
    return replace(record, cases=cases)


def _reason_in(checks: list[CheckRecord], had_an_engine: bool) -> Unmeasured | None:
    """Infer from a case's checks why the case has no hits. Return None if they do not say."""
    if had_an_engine:
        if checks and not any(check.live for check in checks):
            message = "none of its live checks was selected, or it needs an engine that was not named"
            return Unmeasured("left_out", message)
        checks = [check for check in checks if check.compares_hits] or [
            check for check in checks if check.live
        ]
    if checks and all(check.outcome == "skipped" for check in checks):
        return Unmeasured("unsupported", checks[0].message or "skipped")
    for check in checks:
        if check.blame == "release" or (check.outcome == "failed" and check.compares_hits):
            return Unmeasured("release", check.first_line)
        if check.blame == "kvconform":
            return Unmeasured("kvconform", check.first_line)
    return None


def _from_v2(record: RunRecord) -> RunRecord:
    """Mark the checks that had no estimate, which version 2 shows only in their messages."""
    checks = [
        replace(check, blame="no estimate") if "there is no estimate" in check.message else check
        for check in record.checks
    ]
    return replace(record, checks=checks)


def _from_v1(document: Document) -> Document:
    compares_hits = _V1_COMPARES_HITS.split()
    live = compares_hits + _V1_OTHER_LIVE.split()
    checks = [
        check | {"live": check["check"] in live, "compares_hits": check["check"] in compares_hits}
        for check in document["checks"]
    ]
    new: Document = {"verdict": "INCOMPLETE", "engine_packages": {}, "gaps": [], "other_failures": []}
    return document | new | {"schema": SCHEMA, "checks": checks}
