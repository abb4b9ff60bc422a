"""One request of a case folder, and its bytes in the two files."""

from dataclasses import dataclass, field, replace

from kvconform.support.documents import Document, compact_json
from kvconform.traces.readers.values import is_token_ids

BLOCK_SIZE = 16
CSV_COLUMNS = ("arrived_at", "num_prefill_tokens", "num_decode_tokens", "session_id", "block_hash_ids")


def exact_output(tokens: int) -> Document:
    """The request fields that make a server write this many tokens, no more and no fewer."""
    return {"min_tokens": tokens, "max_tokens": tokens, "ignore_eos": True}


def prompt_problem(body: Document) -> str | None:
    prompt = body.get("prompt")
    if not prompt:
        return "body.prompt is missing or empty"
    is_usable = isinstance(prompt, str) or is_token_ids(prompt)
    return None if is_usable else "body.prompt is neither text nor token ids"


@dataclass(frozen=True)
class CaseRow:
    """The fields are the private file's keys, in order."""

    source_index: int
    arrived_at: float
    input_length: int
    output_length: int
    session_id: int
    runtime_block_ids: list[int] = field(repr=False)
    body: Document = field(repr=False)

    @property
    def adds_special_tokens(self) -> bool:
        """Whether a server puts its tokenizer's BOS before this text. It does unless told not to."""
        return bool(self.body.get("add_special_tokens", True))

    def with_output_length(self, tokens: int) -> "CaseRow":
        body = self.body | exact_output(tokens)
        return replace(self, output_length=tokens, body=body)

    def public_line(self, trailing_bar: bool = False) -> str:
        ids = "|".join(map(str, self.runtime_block_ids))
        # Frontier's CSV reader takes an empty cell or a bare id for a number, and then fails on it.
        bar = "|" if trailing_bar and len(self.runtime_block_ids) < 2 else ""
        return (
            f"{self.arrived_at:.12f},{self.input_length},{self.output_length},{self.session_id},{ids}{bar}\n"
        )

    def private_line(self) -> str:
        return compact_json(vars(self)) + "\n"

    def vector_line(self) -> str:
        return compact_json(list(vars(self).values())[:6]) + "\n"
