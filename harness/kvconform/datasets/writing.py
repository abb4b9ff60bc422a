"""Streaming a dataset to disk, and re-encoding what was written."""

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


def sample_of(trace: Trace) -> list[int]:
    """Everything if that is cheap. Else the first and last requests, and others spread between them."""
    if trace.input_lengths.sum() <= _SAMPLE_TOKENS:
        return list(range(len(trace)))
    chosen = {0, len(trace) - 1}
    room = _SAMPLE_TOKENS - trace.input_lengths[list(chosen)].sum()
    for parts in (2, 4, 8, 16, 32, 64):  # coarse places first, so that the budget never runs out at one end
        for index in (len(trace) * part // parts for part in range(1, parts, 2)):
            if index not in chosen and trace.input_lengths[index] <= room:
                room -= trace.input_lengths[index]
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
    """Write `path`, unless one of the `verified` rows turns out not to be exact."""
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
                raise CheckFailure(f"{path} was not written: {problem}")


def _write_rows(
    file: IO[bytes], trace: Trace, writer: PromptWriter, format: DatasetFormat, verified: set[int]
) -> Iterator[str]:
    """Write every row, and yield the prompts of some as a reader of those bytes gets them."""
    batch: list[bytes] = []
    size, written = 0, None
    # One batch is on its way to the disk while the next is made.
    with ThreadPoolExecutor(1) as disk:
        for index in progress(range(len(trace)), "writing"):
            row = format.row(trace, index, writer.text(index))
            batch += row
            size += sum(map(len, row))
            if size >= _BATCH_BYTES or index == len(trace) - 1:
                if written:
                    written.result()
                written = disk.submit(lambda pieces: file.write(b"".join(pieces)), batch)
                batch, size = [], 0
            if index in verified:
                yield json.loads(b"".join(row))[format.text_key]
        if written:
            written.result()
