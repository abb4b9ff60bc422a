"""One request of a case folder, and its lines in the public CSV file and the private JSONL file."""

from dataclasses import dataclass, field, replace

from kvconform.support.documents import Document, compact_json
from kvconform.traces.readers.values import is_token_ids

BLOCK_SIZE = 16
CSV_COLUMNS = ("arrived_at", "num_prefill_tokens", "num_decode_tokens", "session_id", "block_hash_ids")


def exact_output(tokens: int) -> Document:
    """Return the request fields that make a server generate exactly this many tokens."""
    return {"min_tokens": tokens, "max_tokens": tokens, "ignore_eos": True}


def prompt_problem(body: Document) -> str | None:
    prompt = body.get("prompt")
    if not prompt:
        return "body.prompt is missing or empty"
    is_usable = isinstance(prompt, str) or is_token_ids(prompt)
    return None if is_usable else "body.prompt is neither text nor token ids"


@dataclass(frozen=True)
class CaseRow:
    """One request of a case folder. The fields are the keys of the private JSONL file, in order."""

    source_index: int
    arrived_at: float
    input_length: int
    output_length: int
    session_id: int
    runtime_block_ids: list[int] = field(repr=False)
    body: Document = field(repr=False)

    @property
    def adds_special_tokens(self) -> bool:
        """Return whether a server adds its tokenizer's BOS to this prompt, which it does by default."""
        return bool(self.body.get("add_special_tokens", True))

    def with_output_length(self, tokens: int) -> "CaseRow":
        body = self.body | exact_output(tokens)
        return replace(self, output_length=tokens, body=body)

    def public_line(self, trailing_bar: bool = False) -> str:
        ids = "|".join(map(str, self.runtime_block_ids))
        # The Frontier simulator parses an empty cell or a single id as a number, and then fails on it.
        bar = "|" if trailing_bar and len(self.runtime_block_ids) < 2 else ""
        return (
            f"{self.arrived_at:.12f},{self.input_length},{self.output_length},{self.session_id},{ids}{bar}\n"
        )

    def private_line(self) -> str:
        return compact_json(vars(self)) + "\n"

    def vector_line(self) -> str:
        """Return the line that the manifest's `row_vector_sha256` hashes: every field but the body."""
        return compact_json(list(vars(self).values())[:6]) + "\n"
