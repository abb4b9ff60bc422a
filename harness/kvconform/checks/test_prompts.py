"""The written text, re-encoded by the real tokenizer, has the trace's structure."""

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.rows import BLOCK_SIZE
from kvconform.cases.workload import Workload
from kvconform.checks.helpers import applies_to, require
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.prompts.structure import SharingCheck, block_problems, length_problem, special_token_problem
from kvconform.prompts.vocabulary import safe_vocabulary


def test_prompts_encode_to_their_length(case: Case, folder: CaseFolder, encoded: list[Tokens]) -> None:
    """Each prompt is exactly as many tokens as its row says."""
    pairs = enumerate(zip(encoded, folder.rows, strict=True))
    require(case.id, (length_problem(index, tokens, row.input_length) for index, (tokens, row) in pairs))


@applies_to(lambda case: case.has_generated_text)
def test_round_trip_is_stable(
    case: Case, folder: CaseFolder, tokenizer: Tokenizer, encoded: list[Tokens]
) -> None:
    """Decoding a prompt's tokens gives its text back, so any number of round trips changes nothing."""
    texts = (tokenizer.text_of(tokens[int(case.server_adds_bos) :]) for tokens in encoded)
    pairs = enumerate(zip(texts, folder.rows, strict=True))
    require(
        case.id,
        (
            f"request {index} does not decode to its own text"
            for index, (text, row) in pairs
            if text != row.body["prompt"]
        ),
    )


@applies_to(lambda case: case.has_generated_text or case.is_fixed)
def test_prompts_hold_no_special_tokens(case: Case, tokenizer: Tokenizer, encoded: list[Tokens]) -> None:
    """Nothing in a prompt is a special token, apart from a BOS that the case asks for."""
    require(
        case.id,
        (
            special_token_problem(index, tokens, tokenizer, case.server_adds_bos)
            for index, tokens in enumerate(encoded)
        ),
    )


@applies_to(lambda case: case.has_generated_text)
def test_sharing_equals_the_trace(
    case: Case, workload: Workload, tokenizer: Tokenizer, encoded: list[Tokens]
) -> None:
    """Any two prompts share exactly as many tokens as the trace says."""
    sharing = SharingCheck(workload.trace, len(safe_vocabulary(tokenizer).words), case.server_adds_bos)
    require(case.id, (sharing.problem(index, tokens) for index, tokens in enumerate(encoded)))


@applies_to(lambda case: not case.is_fixed)
def test_block_ids_match_the_text(case: Case, folder: CaseFolder, encoded: list[Tokens]) -> None:
    """Two public block ids are equal exactly when the prompts agree up to the end of those blocks."""
    require(case.id, block_problems(encoded, (row.block_ids for row in folder.public_rows), BLOCK_SIZE))
