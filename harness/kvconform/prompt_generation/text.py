"""Generating the prompt text for a trace.

The output is a contract: the same trace, tokenizer and seed give the same bytes in every release.

A trace is a tree of blocks, in which siblings are different blocks that follow the same prefix. Each block
starts with its rank among its siblings, written with words as digits, lowest digit first. This makes siblings
differ as early as possible. The rest of the block is filler words, chosen by a hash of its path in the tree.
"""

import os
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokenizer, load_tokenizer
from kvconform.prompt_generation.vocabulary import WordVocabulary, safe_vocabulary
from kvconform.support.seeded import STEP, Keys, mix, seed_key
from kvconform.support.wording import count_text
from kvconform.traces.trace import Ints, Trace

_MAX_SIBLINGS = 2**30
_DRAWS = 2**16
_DRAWS_PER_HASH = 4
T = TypeVar("T", bound=np.generic)


def sibling_ranks(trace: Trace) -> Ints:
    """Return each block's rank among its siblings: the number of children its parent had before it."""
    order = np.argsort(trace.parents, kind="stable")
    grouped = trace.parents[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - grouped.searchsorted(grouped)
    return ranks


def rank_digits(words: int) -> int:
    """Return how many words it takes to write any sibling rank, given the size of the vocabulary."""
    return next(digits for digits in range(1, 32) if words**digits >= _MAX_SIBLINGS)


class PromptWriter:
    """A generator of the prompt text for any request of one trace."""

    def __init__(
        self, trace: Trace, vocabulary: WordVocabulary, seed: int = 0, server_adds_bos: bool = False
    ) -> None:
        self._trace = trace
        self._vocabulary = vocabulary
        self._bos = int(server_adds_bos)
        fillers = vocabulary.words[: vocabulary.fillers]
        self._filler_text = np.frombuffer("".join(fillers).encode(), dtype=f"V{len(fillers[0])}")
        self._text_by_draw = self._filler_text[np.arange(_DRAWS) * vocabulary.fillers // _DRAWS]
        self._steps = np.arange(1, trace.block_size // _DRAWS_PER_HASH + 2, dtype=np.uint64) * STEP

        ranks = sibling_ranks(trace)
        _raise_if_impossible(trace, ranks, len(vocabulary.words), self._bos)
        self._keys, parent_keys = _path_keys(trace, ranks, seed)
        self._openings = _openings(parent_keys, ranks, vocabulary)[:, : trace.block_size]
        self._opening_text = self._filler_text.take(self._openings, mode="clip")
        # A block starts with a word of another width only if it has more siblings than there are fillers.
        is_irregular = np.asarray(self._openings.max(axis=1) >= vocabulary.fillers)
        self._irregular_requests = set(trace.owners[is_irregular[trace.nodes]].tolist())

    def text(self, index: int) -> bytes:
        """Return the prompt of one request. It has only ASCII letters and spaces."""
        path, length = self._trace.path(index), int(self._trace.input_lengths[index])
        size = min(self._trace.block_size, length)
        hashes = mix(self._keys[path, None] + self._steps[: -(-size // _DRAWS_PER_HASH)])
        blocks = self._text_by_draw.take(hashes.astype("<u8", copy=False).view("<u2")[:, :size], mode="wrap")
        blocks[:, : self._openings.shape[1]] = self._opening_text[path, :size]
        text = self._flatten(blocks, length).tobytes()
        if index in self._irregular_requests:
            words = np.zeros(blocks.shape, dtype=np.uint32)
            words[:, : self._openings.shape[1]] = self._openings[path, :size]
            text = self._insert_irregular_words(text, self._flatten(words, length))
        return text if self._vocabulary.leading_space else text[1:]

    def _flatten(self, blocks: NDArray[T], length: int) -> NDArray[T]:
        """Join the blocks into the words of a prompt of `length` tokens, counting any BOS."""
        flat = blocks.reshape(-1)
        # The BOS takes the first position of the first block, so that block's last word is dropped.
        return (np.delete(flat, blocks.shape[1] - 1) if self._bos else flat)[: length - self._bos]

    def _insert_irregular_words(self, text: bytes, words: NDArray[np.uint32]) -> bytes:
        """Substitute the words whose width differs from that of the fillers into the text."""
        width = self._filler_text.itemsize
        pieces = []
        done = 0
        for position in np.flatnonzero(words >= self._vocabulary.fillers).tolist():
            pieces += [text[done : position * width], self._vocabulary.words[words[position]].encode()]
            done = (position + 1) * width
        return b"".join([*pieces, text[done:]])


def _raise_if_impossible(trace: Trace, ranks: Ints, words: int, bos: int) -> None:
    if bos and trace.input_lengths.min() < 2:
        raise InputError(
            f"request {trace.input_lengths.argmin()} has 1 token, "
            "so the server's BOS leaves no text to send. "
            "Send prompts with add_special_tokens false instead."
        )
    usable_tokens = min(trace.block_size - bos, rank_digits(words))
    if ranks.max() >= words**usable_tokens:
        raise InputError(
            f"the trace has {ranks.max() + 1} different blocks after one prefix, and they cannot all differ "
            f"within {count_text(usable_tokens, 'token')}. Use a trace with a larger block size."
        )


def _path_keys(trace: Trace, ranks: Ints, seed: int) -> tuple[Keys, Keys]:
    """Return the random key of each block, and the key of its parent.

    A key depends only on the block's path in the tree, so editing a trace changes little of its text.
    """
    depths = np.empty(trace.node_count, dtype=np.int64)
    depths[trace.nodes] = trace.depths
    keys = np.empty(trace.node_count + 1, dtype=np.uint64)
    keys[-1] = seed_key("prompts", seed)  # The root's index is -1.
    for level in np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1]):
        keys[level] = mix(mix(keys[trace.parents[level]]) ^ (ranks[level] + 1).astype(np.uint64) * STEP)
    return keys[:-1], keys[trace.parents]


def _openings(parent_keys: Keys, ranks: Ints, vocabulary: WordVocabulary) -> NDArray[np.uint32]:
    """Return the first words of each block, which spell its rank among its siblings.

    Each digit is rotated by a hash of the digits before it, so that rank 0 looks like filler.
    """
    base, fillers = len(vocabulary.words), vocabulary.fillers
    openings = np.empty((len(ranks), rank_digits(base)), dtype=np.uint32)
    state = ~parent_keys
    for place in range(openings.shape[1]):
        ranks, digits = np.divmod(ranks, base)
        state = mix(state)
        rotation = (state % np.uint64(fillers)).astype(np.int64)
        openings[:, place] = np.where(digits < fillers, (digits + rotation) % fillers, digits)
        state += (digits + 1).astype(np.uint64) * STEP
    return openings


def prompt_writer(
    trace: Trace, tokenizer: Tokenizer, seed: int = 0, server_adds_bos: bool = False
) -> PromptWriter:
    if server_adds_bos and (tokenizer.added_before, tokenizer.added_after) != (1, 0):
        raise InputError(
            f"{tokenizer.name}: prompts cannot be shortened for exactly one BOS, since this tokenizer adds "
            f"{tokenizer.added_before} tokens before a text and {tokenizer.added_after} after it. "
            "Remove --server-adds-bos, or `server_adds_bos` from the case."
        )
    return PromptWriter(trace, safe_vocabulary(tokenizer), seed, server_adds_bos)


def generate_prompts(
    trace: Trace,
    tokenizer: str | os.PathLike[str],
    *,
    seed: int = 0,
    server_adds_bos: bool = False,
    trust_remote_code: bool = False,
) -> Iterator[str]:
    """Return one prompt for each request of a trace.

    `tokenizer` is a profile name, a hub name or a folder.
    """
    writer = prompt_writer(trace, load_tokenizer(tokenizer, trust_remote_code), seed, server_adds_bos)
    return (writer.text(index).decode() for index in range(len(trace)))
