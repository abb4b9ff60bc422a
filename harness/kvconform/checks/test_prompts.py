"""These checks tokenize the prompts in the case folder again, with the model's real tokenizer."""

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.rows import BLOCK_SIZE
from kvconform.checks.marks import applies_to
from kvconform.checks.messages import REPORT_TO_KVCONFORM, describe_problems
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.prompt_generation.structure import (
    SharingCheck,
    block_problems,
    length_problem,
    special_token_problem,
)
from kvconform.prompt_generation.vocabulary import safe_vocabulary
from kvconform.traces.trace import Trace

_CHECK_THE_SOURCE = (
    "If the case's source supplies the prompts, check that they were made with this model's tokenizer. "
    "Otherwise report this as a bug in kvconform."
)


def test_prompts_encode_to_their_length(
    kv_case: Case, kv_folder: CaseFolder, kv_encoded: list[Tokens]
) -> None:
    """Each prompt tokenizes to exactly the input length that its row states."""
    for index, (tokens, row) in enumerate(zip(kv_encoded, kv_folder.rows, strict=True)):
        problem = length_problem(index, tokens, row.input_length)
        assert not problem, describe_problems(kv_case, [problem], _CHECK_THE_SOURCE)


@applies_to(lambda case: case.has_generated_text)
def test_round_trip_is_stable(
    kv_case: Case, kv_folder: CaseFolder, kv_tokenizer: Tokenizer, kv_encoded: list[Tokens]
) -> None:
    """Decoding a prompt's tokens gives its text back, so any number of round trips changes nothing."""
    for index, (tokens, row) in enumerate(zip(kv_encoded, kv_folder.rows, strict=True)):
        is_stable = kv_tokenizer.text_of(tokens[int(kv_case.server_adds_bos) :]) == row.body["prompt"]
        assert is_stable, (
            f"{kv_case.id}, request {index} does not decode to its original text after it is tokenized\n"
            f"{REPORT_TO_KVCONFORM}"
        )


@applies_to(lambda case: case.has_generated_text or case.is_fixed)
def test_prompts_hold_no_special_tokens(
    kv_case: Case, kv_tokenizer: Tokenizer, kv_encoded: list[Tokens]
) -> None:
    """No prompt contains a special token, apart from the BOS that `server_adds_bos` asks for."""
    for index, tokens in enumerate(kv_encoded):
        problem = special_token_problem(index, tokens, kv_tokenizer, kv_case.server_adds_bos)
        assert not problem, describe_problems(kv_case, [problem], REPORT_TO_KVCONFORM)


@applies_to(lambda case: case.has_generated_text)
def test_sharing_equals_the_trace(
    kv_case: Case, kv_trace: Trace, kv_tokenizer: Tokenizer, kv_encoded: list[Tokens]
) -> None:
    """Any two prompts share exactly as many tokens as the trace says."""
    sharing = SharingCheck(kv_trace, len(safe_vocabulary(kv_tokenizer).words), kv_case.server_adds_bos)
    problems = [sharing.problem(index, tokens) for index, tokens in enumerate(kv_encoded)]
    assert not any(problems), describe_problems(kv_case, problems, REPORT_TO_KVCONFORM)


@applies_to(lambda case: not case.is_fixed)
def test_block_ids_match_the_text(kv_case: Case, kv_folder: CaseFolder, kv_encoded: list[Tokens]) -> None:
    """Two public block ids are equal exactly when the prompts agree up to the end of those blocks."""
    ids = (row.block_ids for row in kv_folder.public_rows)
    salts = [row.body.get("cache_salt") for row in kv_folder.rows]
    problems = list(block_problems(kv_encoded, ids, BLOCK_SIZE, salts))
    assert not problems, describe_problems(kv_case, problems, _CHECK_THE_SOURCE)
