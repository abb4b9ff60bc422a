"""Any tool's dataset, re-encoded and held to what it claims."""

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
    row: int
    """From 0, in the order of the file."""
    found: int
    stated: int


@dataclass
class DatasetAudit:
    rows: int = 0
    prompt_tokens: int = 0
    shared_tokens: int = 0
    rows_with_a_stated_length: int = 0
    wrong_length: list[LengthMismatch] = field(default_factory=list)
    special_tokens: list[LengthMismatch] = field(default_factory=list)
    duplicates: list[int] = field(default_factory=list)
    """Rows that equal an earlier one. A trace may say so, so they are no fault by themselves."""
    wrong_sharing: list[LengthMismatch] = field(default_factory=list)
    trace_requests: int | None = None
    trace_shared_tokens: int | None = None

    @property
    def inexact_rows(self) -> int:
        return len({one.row for one in (*self.wrong_length, *self.special_tokens, *self.wrong_sharing)})

    @property
    def has_faults(self) -> bool:
        return bool(self.inexact_rows) or self.trace_requests not in (None, self.rows)


def audit(dataset: TraceSource, against: Trace | None, most_rows: int | None) -> DatasetAudit:
    """Row N is held to the trace's request N: its length, and the longest prefix that an earlier one has."""
    assert dataset.prompter
    prompter = replace(dataset.prompter, longest=limits.PROMPT_TOKENS)  # no row is left out
    reader, tokenizer = replace(dataset, prompter=prompter).reader(), prompter.tokenizer
    entries = itertools.islice(reader.entries(), most_rows)
    if not (first := next(entries, None)) or not first.text:
        raise InputError(f"{reader.source}: it holds no prompts")
    lengths, shared = (
        (against.input_lengths.tolist(), shared_tokens(against).tolist()) if against else ([], [])
    )
    found, index, seen, special = DatasetAudit(), PrefixIndex(), set(), list(tokenizer.special_ids)
    for row, one in enumerate(prompter.encoded(itertools.chain([first], entries))):
        length, sharing = len(one.prompt), index.add(row, one.prompt, one.entry.scope).length
        found.rows += 1
        found.prompt_tokens += length
        found.shared_tokens += sharing
        stated = [claim for claim in (one.entry.input_length, *lengths[row : row + 1]) if claim]
        found.rows_with_a_stated_length += bool(stated)
        found.wrong_length += [LengthMismatch(row, length, claim) for claim in stated if claim != length][:1]
        found.wrong_sharing += [
            LengthMismatch(row, sharing, claim) for claim in shared[row : row + 1] if claim != sharing
        ]
        own = one.prompt[tokenizer.added_before * one.text.adds_special_tokens :]
        if not one.text.chat and (count := int(np.isin(own, special).sum())):  # a template's are meant
            found.special_tokens.append(LengthMismatch(row, count, 0))
        if (digest := hashlib.sha256(one.prompt.tobytes()).digest()) in seen:
            found.duplicates.append(row)
        seen.add(digest)
    reader.report([first])
    if against:
        found.trace_requests, found.trace_shared_tokens = len(against), sum(shared)
    return found
