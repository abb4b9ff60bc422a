"""Auditing any tool's dataset, by tokenizing its prompts and checking their lengths and shared prefixes."""

import hashlib
import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from kvconform.errors import InputError
from kvconform.estimates.ideal import shared_tokens
from kvconform.prompt_generation.structure import PrefixIndex
from kvconform.support import limits
from kvconform.tokenization.sources import TraceSource
from kvconform.traces.trace import Trace


@dataclass(frozen=True)
class LengthMismatch:
    """A token count in one dataset row that differs from the expected count."""

    row: int
    """The row's index in the file, starting at 0."""
    found: int
    stated: int


@dataclass
class DatasetAudit:
    """The totals and the inexact rows that `kvconform audit` found in a dataset."""

    rows: int = 0
    prompt_tokens: int = 0
    shared_tokens: int = 0
    rows_with_a_stated_length: int = 0
    wrong_length: list[LengthMismatch] = field(default_factory=list)
    special_tokens: list[LengthMismatch] = field(default_factory=list)
    duplicates: list[int] = field(default_factory=list)
    """The rows whose prompt equals an earlier one. They do not fail the audit, since a trace may repeat
    prompts."""
    wrong_sharing: list[LengthMismatch] = field(default_factory=list)
    trace_requests: int | None = None
    trace_shared_tokens: int | None = None

    @property
    def inexact_rows(self) -> int:
        return len(
            {mismatch.row for mismatch in (*self.wrong_length, *self.special_tokens, *self.wrong_sharing)}
        )

    @property
    def has_faults(self) -> bool:
        return bool(self.inexact_rows) or self.trace_requests not in (None, self.rows)


def audit(dataset: TraceSource, against: Trace | None, max_rows: int | None) -> DatasetAudit:
    """Tokenize a dataset's prompts, and find the rows whose length, sharing or special tokens are wrong.

    With a trace in `against`, row N is also compared with the trace's request N: both must have the same
    length, and share an equally long prefix with earlier rows.
    """
    assert dataset.encoder
    # The limit is raised so that no row is dropped for its length.
    encoder = replace(dataset.encoder, max_model_len=limits.PROMPT_TOKENS)
    reader = replace(dataset, encoder=encoder).reader()
    tokenizer = encoder.tokenizer
    entries = itertools.islice(reader.entries(), max_rows)
    first = next(entries, None)
    if not first or not first.text:
        raise InputError(f"{reader.source}: it holds no prompts to audit. Give a dataset with prompt text.")
    trace_lengths = against.input_lengths.tolist() if against else []
    trace_sharing = shared_tokens(against).tolist() if against else []
    result = DatasetAudit()
    prefixes = PrefixIndex()
    seen_prompts = set()
    special_ids = list(tokenizer.special_ids)
    for row, request in enumerate(encoder.encode(itertools.chain([first], entries))):
        length = len(request.prompt)
        sharing = prefixes.add(row, request.prompt, request.entry.scope).length
        result.rows += 1
        result.prompt_tokens += length
        result.shared_tokens += sharing
        stated_lengths = [
            claim for claim in (request.entry.input_length, *trace_lengths[row : row + 1]) if claim
        ]
        if stated_lengths:
            result.rows_with_a_stated_length += 1
        if wrong_lengths := [claim for claim in stated_lengths if claim != length]:
            result.wrong_length.append(LengthMismatch(row, length, wrong_lengths[0]))
        if row < len(trace_sharing) and trace_sharing[row] != sharing:
            result.wrong_sharing.append(LengthMismatch(row, sharing, trace_sharing[row]))
        # A chat template adds special tokens on purpose.
        if not request.text.chat:
            text_start = tokenizer.added_before if request.text.adds_special_tokens else 0
            if count := int(np.isin(request.prompt[text_start:], special_ids).sum()):
                result.special_tokens.append(LengthMismatch(row, count, 0))
        digest = hashlib.sha256(request.prompt.tobytes()).digest()
        if digest in seen_prompts:
            result.duplicates.append(row)
        seen_prompts.add(digest)
    reader.report([first])
    if against:
        result.trace_requests = len(against)
        result.trace_shared_tokens = sum(trace_sharing)
    return result
