"""These checks read the case folder, in which kvconform writes a case's requests to disk.

The folder must be well formed, and must hold the requests that the case describes.
"""

import filecmp
from pathlib import Path

from kvconform.cases import rules
from kvconform.cases.case import Case
from kvconform.cases.folder import MANIFEST, CaseFolder
from kvconform.cases.materialize import materialize_case
from kvconform.cases.rows import BLOCK_SIZE
from kvconform.cases.workload import load_source_workload, load_workload
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import REPORT_TO_KVCONFORM, describe_problems
from kvconform.estimates.estimate import estimate
from kvconform.measuring.suite import Suite
from kvconform.models.tokenizer import Tokenizer
from kvconform.traces.trace import Trace


def test_files_match_their_schemas(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The manifest, the summary and every row have the format's fields and no others."""
    problems = list(rules.schema_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_only_complete_blocks_have_ids(kv_case: Case, kv_folder: CaseFolder) -> None:
    """In a trace case, a request has one public id per complete 16-token block.

    In a fixed case it has none.
    """
    problems = list(rules.block_count_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_public_and_private_rows_agree(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The public file, the private file and the summary describe the same requests.

    Each request body also asks for exactly its output length.
    """
    problems = list(rules.agreement_problems(kv_folder)) or list(rules.summary_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_nothing_private_is_public(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The public folder holds no prompt text, no token ids and no unknown file."""
    problems = list(rules.privacy_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_arrivals_and_rates(kv_case: Case, kv_folder: CaseFolder) -> None:
    """Arrival times never decrease, and in a fixed case they are evenly spaced.

    The global request rate is `tp` times the rate per GPU.
    """
    problems = list(rules.arrival_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_manifest_hashes(kv_case: Case, kv_folder: CaseFolder) -> None:
    """Every SHA-256 in the manifest and the summary matches the bytes on disk."""
    problems = list(rules.hash_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


@applies_to(lambda case: case.is_fixed)
def test_fixed_requests_share_nothing(kv_case: Case, kv_folder: CaseFolder) -> None:
    """No two prompts of a fixed case begin with the same token."""
    problems = list(rules.fixed_sharing_problems(kv_folder))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_rows_are_the_cases_requests(kv_case: Case, kv_folder: CaseFolder, kv_trace: Trace) -> None:
    """The folder has the case's `tp`, and its requests have the case's lengths and relative arrival times."""

    def message(problem: str) -> str:
        return describe_problems(kv_case, [problem], REPORT_TO_KVCONFORM)

    rows = kv_folder.rows
    tp = kv_folder.manifest["tensor_parallel_size"]
    assert tp == kv_case.deployment.tp, message(
        f"the case folder has tp {tp}, but the case has tp {kv_case.deployment.tp}"
    )
    assert len(rows) == len(kv_trace), message(
        f"the case folder has {len(rows)} requests, but the case has {len(kv_trace)}"
    )
    for index, row in enumerate(rows):
        lengths = int(kv_trace.input_lengths[index]), int(kv_trace.output_lengths[index])
        drift = (row.arrived_at - rows[0].arrived_at) - (kv_trace.arrivals[index] - kv_trace.arrivals[0])
        assert (row.input_length, row.output_length) == lengths, message(
            f"request {index} has {row.input_length} input and {row.output_length} output tokens in the case "
            f"folder, but {lengths[0]} and {lengths[1]} in the case"
        )
        assert abs(drift) <= 1e-8, message(
            f"request {index} arrives {drift:g} s off in the case folder, compared with the case"
        )


@applies_to(lambda case: case.expect.dataset_totals)
def test_expected_figures(kv_case: Case, kv_suite: Suite) -> None:
    """The counts of requests, dropped requests, prompt tokens and ideal hits equal those under `expect`."""
    workload = kv_suite.workload(kv_case)
    if workload.copies:  # `expect` describes the source, so that it holds at every `load.scale`.
        workload = load_source_workload(kv_case, kv_suite.access, lambda: kv_suite.tokenizer(kv_case.profile))
    ideal = estimate(workload.trace, block_size=BLOCK_SIZE)
    found = {
        "requests": len(workload.trace),
        "dropped": workload.dropped,
        "prompt_tokens": ideal.prompt_tokens,
        "ideal_hit_tokens": ideal.hit_tokens,
    }
    stated = kv_case.expect.dataset_totals
    wrong = [
        f"{name} is {found[name]}, but expect.{name} is {stated[name]}"
        for name in stated
        if found[name] != stated[name]
    ]
    assert not wrong, describe_problems(
        kv_case, wrong, "If the requests were meant to change, update `expect` in the case file."
    )


@applies_to(lambda case: case.dataset)
def test_dataset_has_the_same_requests(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The dataset for a benchmark tool has each request's prompt, lengths and arrival time."""
    problems = list(rules.dataset_problems(kv_folder, kv_case.dataset))
    assert not problems, describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


def test_second_materialization_is_identical(
    kv_case: Case, kv_folder: CaseFolder, kv_tokenizer: Tokenizer, kv_suite: Suite, tmp_path: Path
) -> None:
    """Writing the case folder a second time gives the same bytes, apart from the manifest's two paths."""
    second_manifest = materialize_case(
        kv_case, load_workload(kv_case, kv_suite.access, lambda: kv_tokenizer), kv_tokenizer, tmp_path
    )
    names = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")} - {MANIFEST}
    _, differing, unreadable = filecmp.cmpfiles(kv_folder.root, tmp_path, sorted(names), shallow=False)
    keys = [key for key in second_manifest if key not in ("public_csv", "private_jsonl")]
    changed = (
        differing
        + unreadable
        + [f"the manifest's {key}" for key in keys if second_manifest[key] != kv_folder.manifest[key]]
    )
    assert not changed, describe_problems(
        kv_case,
        (f"{part} came out differently the second time that the case folder was written" for part in changed),
        "Check that the case's source did not change during the run. If it did not, report this as a bug in "
        "kvconform.",
    )
