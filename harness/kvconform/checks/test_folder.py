"""The case folder is well formed, and is what the case describes."""

import filecmp
from pathlib import Path

from kvconform.cases import rules
from kvconform.cases.case import Case
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.folder import MANIFEST, CaseFolder
from kvconform.cases.materialize import materialize_case
from kvconform.cases.rows import BLOCK_SIZE
from kvconform.cases.workload import Workload, load_workload
from kvconform.checks.helpers import applies_to, require, require_equal, unequal
from kvconform.estimates.tiers import estimate
from kvconform.models.tokenizer import Tokenizer


def test_files_match_their_schemas(case: Case, folder: CaseFolder) -> None:
    """The manifest, the summary and every row have the format's fields and no others."""
    require(case.id, rules.schema_problems(folder))


def test_only_complete_blocks_have_ids(case: Case, folder: CaseFolder) -> None:
    """A trace request has one public id for each complete 16-token block. A fixed request has none."""
    require(case.id, rules.block_count_problems(folder))


def test_public_and_private_rows_agree(case: Case, folder: CaseFolder) -> None:
    """Both files and the summary describe the same requests, and each body asks for its output length."""
    require(case.id, rules.agreement_problems(folder))
    require(case.id, rules.summary_problems(folder))


def test_nothing_private_is_public(case: Case, folder: CaseFolder) -> None:
    """The public folder holds no prompt text, no token ids and no unknown file."""
    require(case.id, rules.privacy_problems(folder))


def test_arrivals_and_rates(case: Case, folder: CaseFolder) -> None:
    """Arrivals never go back, fixed ones are evenly spaced, and the global rate is tp times a GPU's."""
    require(case.id, rules.arrival_problems(folder))


def test_manifest_hashes(case: Case, folder: CaseFolder) -> None:
    """Every stated hash is that of the bytes on disk."""
    require(case.id, rules.hash_problems(folder))


@applies_to(lambda case: case.is_fixed)
def test_fixed_requests_share_nothing(case: Case, folder: CaseFolder) -> None:
    """No two prompts of a fixed case begin with the same token."""
    require(case.id, rules.fixed_sharing_problems(folder))


def test_rows_are_the_cases_requests(case: Case, folder: CaseFolder, workload: Workload) -> None:
    """The folder has the case's tp, and its requests with their lengths and their spacing in time."""
    trace, rows = workload.trace, folder.rows
    require_equal(case.id, "tp", folder.manifest["tensor_parallel_size"], case.tp)
    require_equal(case.id, "requests", len(rows), len(trace))
    for index, row in enumerate(rows):
        lengths = int(trace.input_lengths[index]), int(trace.output_lengths[index])
        drift = (row.arrived_at - rows[0].arrived_at) - (trace.arrivals[index] - trace.arrivals[0])
        if (row.input_length, row.output_length) != lengths or abs(drift) > 1e-8:
            require(case.id, [f"request {index} is not the case's, in its lengths {lengths} or in its time"])


@applies_to(lambda case: "expect" in case.spec)
def test_expected_figures(case: Case, workload: Workload) -> None:
    """The figures under `expect` in the case file hold."""
    ideal = estimate(workload.trace, block_size=BLOCK_SIZE)
    found = {
        "requests": len(workload.trace),
        "dropped": workload.dropped,
        "prompt_tokens": ideal.prompt_tokens,
        "ideal_hit_tokens": ideal.hit_tokens,
    }
    require(case.id, (unequal(name, found[name], value) for name, value in case.spec["expect"].items()))


@applies_to(lambda case: "dataset" in case.spec)
def test_dataset_has_the_same_requests(case: Case, folder: CaseFolder) -> None:
    """The dataset for a benchmark tool has each request's prompt, lengths and time."""
    require(case.id, rules.dataset_problems(folder, case.spec["dataset"]))


def test_second_materialization_is_identical(
    case: Case, folder: CaseFolder, tokenizer: Tokenizer, trace_access: TraceAccess, tmp_path: Path
) -> None:
    """Starting again from the case file gives the same bytes, apart from the manifest's two paths."""
    again = materialize_case(case, load_workload(case, trace_access), tokenizer, tmp_path)
    keys = [key for key in again if key not in ("public_csv", "private_jsonl")]
    names = [
        name for path in tmp_path.glob("*/*") if (name := path.relative_to(tmp_path).as_posix()) != MANIFEST
    ]
    _, differing, unreadable = filecmp.cmpfiles(folder.root, tmp_path, names, shallow=False)
    require(case.id, (f"{name} came out differently the second time" for name in differing + unreadable))
    require(case.id, (unequal(f"the manifest's {key}", again[key], folder.manifest[key]) for key in keys))
