"""These checks read a case folder, which must be well formed and hold what the case describes."""

import filecmp
from pathlib import Path

from kvconform.cases import rules
from kvconform.cases.case import Case
from kvconform.cases.folder import MANIFEST, CaseFolder
from kvconform.cases.materialize import materialize_case
from kvconform.cases.rows import BLOCK_SIZE
from kvconform.cases.workload import load_workload
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import problems_in
from kvconform.estimates.estimate import estimate
from kvconform.measuring.suite import Suite
from kvconform.models.tokenizer import Tokenizer
from kvconform.traces.trace import Trace


def test_files_match_their_schemas(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The manifest, the summary and every row have the format's fields and no others."""
    problems = list(rules.schema_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


def test_only_complete_blocks_have_ids(kv_case: Case, kv_folder: CaseFolder) -> None:
    """A trace request has one public id for each complete 16-token block. A fixed request has none."""
    problems = list(rules.block_count_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


def test_public_and_private_rows_agree(kv_case: Case, kv_folder: CaseFolder) -> None:
    """Both files and the summary describe the same requests, and each body asks for its output length."""
    problems = list(rules.agreement_problems(kv_folder)) or list(rules.summary_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


def test_nothing_private_is_public(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The public folder holds no prompt text, no token ids and no unknown file."""
    problems = list(rules.privacy_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


def test_arrivals_and_rates(kv_case: Case, kv_folder: CaseFolder) -> None:
    """Arrivals never go back, fixed ones are evenly spaced, and the global rate is tp times a GPU's."""
    problems = list(rules.arrival_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


def test_manifest_hashes(kv_case: Case, kv_folder: CaseFolder) -> None:
    """Every stated hash is that of the bytes on disk."""
    problems = list(rules.hash_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


@applies_to(lambda case: case.is_fixed)
def test_fixed_requests_share_nothing(kv_case: Case, kv_folder: CaseFolder) -> None:
    """No two prompts of a fixed case begin with the same token."""
    problems = list(rules.fixed_sharing_problems(kv_folder))
    assert not problems, problems_in(kv_case, problems)


def test_rows_are_the_cases_requests(kv_case: Case, kv_folder: CaseFolder, kv_trace: Trace) -> None:
    """The folder has the case's tp, and its requests with their lengths and their spacing in time."""
    rows, tp = kv_folder.rows, kv_folder.manifest["tensor_parallel_size"]
    assert tp == kv_case.deployment.tp, f"{kv_case.id}, tp: {tp}, expected {kv_case.deployment.tp}"
    assert len(rows) == len(kv_trace), f"{kv_case.id}, requests: {len(rows)}, expected {len(kv_trace)}"
    for index, row in enumerate(rows):
        lengths = int(kv_trace.input_lengths[index]), int(kv_trace.output_lengths[index])
        drift = (row.arrived_at - rows[0].arrived_at) - (kv_trace.arrivals[index] - kv_trace.arrivals[0])
        is_not = f"{kv_case.id}, request {index} is not the case's"
        assert (row.input_length, row.output_length) == lengths, f"{is_not}, which has the lengths {lengths}"
        assert abs(drift) <= 1e-8, f"{is_not}: it is {drift:g} s off"


@applies_to(lambda case: case.expect.figures)
def test_expected_figures(kv_case: Case, kv_suite: Suite) -> None:
    """The numbers under `expect` in the case file hold."""
    workload = kv_suite.workload(kv_case)
    ideal = estimate(workload.trace, block_size=BLOCK_SIZE)
    found = {
        "requests": len(workload.trace),
        "dropped": workload.dropped,
        "prompt_tokens": ideal.prompt_tokens,
        "ideal_hit_tokens": ideal.hit_tokens,
    }
    stated = kv_case.expect.figures
    wrong = [
        f"{name}: {found[name]}, expected {stated[name]}" for name in stated if found[name] != stated[name]
    ]
    assert not wrong, problems_in(kv_case, wrong)


@applies_to(lambda case: case.dataset)
def test_dataset_has_the_same_requests(kv_case: Case, kv_folder: CaseFolder) -> None:
    """The dataset for a benchmark tool has each request's prompt, lengths and time."""
    problems = list(rules.dataset_problems(kv_folder, kv_case.dataset))
    assert not problems, problems_in(kv_case, problems)


def test_second_materialization_is_identical(
    kv_case: Case, kv_folder: CaseFolder, kv_tokenizer: Tokenizer, kv_suite: Suite, tmp_path: Path
) -> None:
    """Starting again from the case file gives the same bytes, apart from the manifest's two paths."""
    again = materialize_case(
        kv_case, load_workload(kv_case, kv_suite.access, lambda: kv_tokenizer), kv_tokenizer, tmp_path
    )
    names = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")} - {MANIFEST}
    _, differing, unreadable = filecmp.cmpfiles(kv_folder.root, tmp_path, sorted(names), shallow=False)
    keys = [key for key in again if key not in ("public_csv", "private_jsonl")]
    changed = (
        differing
        + unreadable
        + [f"the manifest's {key}" for key in keys if again[key] != kv_folder.manifest[key]]
    )
    assert not changed, problems_in(
        kv_case, (f"{part} came out differently the second time" for part in changed)
    )
