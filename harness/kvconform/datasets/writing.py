"""Writing a dataset to disk, and tokenizing the written prompts again to verify them."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from kvconform.datasets.formats import DatasetFormat
from kvconform.errors import CheckFailure
from kvconform.models.tokenizer import Tokenizer
from kvconform.prompt_generation.structure import SharingCheck, length_problem, special_token_problem
from kvconform.prompt_generation.text import PromptWriter, prompt_writer
from kvconform.prompt_generation.vocabulary import safe_vocabulary
from kvconform.support.outputs import atomic_file
from kvconform.support.progress import progress
from kvconform.traces.trace import Trace

_SAMPLE_TOKENS = 100_000
_BATCH_BYTES = 2**21


def sample_request_indices(trace: Trace) -> list[int]:
    """Return the indices of the requests to verify by default.

    A small trace is verified in full. A large one is sampled within a token budget: the first and last
    requests, and others spread between them.
    """
    if trace.input_lengths.sum() <= _SAMPLE_TOKENS:
        return list(range(len(trace)))
    chosen = {0, len(trace) - 1}
    budget = _SAMPLE_TOKENS - trace.input_lengths[list(chosen)].sum()
    # Widely spaced requests come first, so that the budget is not spent at one end of the trace.
    for parts in (2, 4, 8, 16, 32, 64):
        for index in (len(trace) * part // parts for part in range(1, parts, 2)):
            if index not in chosen and trace.input_lengths[index] <= budget:
                budget -= trace.input_lengths[index]
                chosen.add(index)
    return sorted(chosen)


def write_dataset(
    path: Path,
    trace: Trace,
    tokenizer: Tokenizer,
    format: DatasetFormat,
    verified: list[int],
    seed: int = 0,
    server_adds_bos: bool = False,
) -> None:
    """Write a dataset to `path`, or nothing if a request whose index is in `verified` is not exact."""
    writer = prompt_writer(trace, tokenizer, seed, server_adds_bos)
    sharing = SharingCheck(trace, len(safe_vocabulary(tokenizer).words), server_adds_bos)
    with atomic_file(path) as file:
        texts = _write_rows(file, trace, writer, format, set(verified))
        for tokens, index in zip(tokenizer.encode_all(texts, server_adds_bos), verified, strict=True):
            problem = (
                length_problem(index, tokens, int(trace.input_lengths[index]))
                or special_token_problem(index, tokens, tokenizer, server_adds_bos)
                or sharing.problem(index, tokens)
            )
            if problem:
                raise CheckFailure(
                    f"{path} was not written: {problem}. Try another tokenizer, and report this as a bug."
                )


def _write_rows(
    file: IO[bytes], trace: Trace, writer: PromptWriter, format: DatasetFormat, verified: set[int]
) -> Iterator[str]:
    """Write every row, and yield the prompt of each row in `verified`, parsed from the written bytes."""
    batch: list[bytes] = []
    size = 0
    pending_write = None
    # A thread writes one batch to disk while the next batch is generated.
    with ThreadPoolExecutor(1) as disk:
        for index in progress(range(len(trace)), "writing"):
            row = format.row(trace, index, writer.text(index))
            batch += row
            size += sum(map(len, row))
            if size >= _BATCH_BYTES or index == len(trace) - 1:
                if pending_write:
                    pending_write.result()
                pending_write = disk.submit(lambda pieces: file.write(b"".join(pieces)), batch)
                batch, size = [], 0
            if index in verified:
                yield json.loads(b"".join(row))[format.text_key]
        if pending_write:
            pending_write.result()
