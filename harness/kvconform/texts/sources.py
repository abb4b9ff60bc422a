"""Any source as a Trace, with or without text."""

import heapq
import itertools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kvconform.errors import InputError, warn
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support import limits
from kvconform.support.files import user_path
from kvconform.texts.prompts import Encoded, Prompter
from kvconform.texts.sessions import Sessions, history_of
from kvconform.traces.paths import TokenTree
from kvconform.traces.readers import hash_trace, requests_of
from kvconform.traces.readers.entries import Entry
from kvconform.traces.readers.folders import PathLike
from kvconform.traces.readers.reader import Reader, ReadOptions
from kvconform.traces.trace import Request, Tokenized, Trace, build_token_trace, refuse_oversized


def load_trace(
    paths: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    block_size: int | None = None,
    model: str | None = None,
    max_requests: int | None = None,
    skip_bad_rows: bool = False,
    time_unit: str | None = None,
    new_turns: bool = False,
    tokenizer: PathLike | None = None,
    chat_template: PathLike | None = None,
    trust_remote_code: bool = False,
) -> Trace:
    """Read files or folders as one trace: filter by `model`, sort by time, keep the first `max_requests`.

    Files that hold text need a `tokenizer`: a profile, a hub name or a folder.
    """
    template = user_path(chat_template) if chat_template else None
    prompter = Prompter(lambda: load_tokenizer(tokenizer, trust_remote_code), template) if tokenizer else None
    options = ReadOptions(format, block_size, model, skip_bad_rows, time_unit, new_turns)
    return Source([paths] if isinstance(paths, str | os.PathLike) else list(paths), options, prompter).trace(
        max_requests
    )


@dataclass(frozen=True)
class Source:
    paths: list[PathLike]
    options: ReadOptions
    prompter: Prompter | None

    def reader(self) -> Reader:
        return Reader(self.paths, self.options, self.prompter.prompted if self.prompter else None)

    def trace(self, max_requests: int | None = None, as_in_the_whole: bool = False) -> Trace:
        if max_requests is not None and max_requests < 1:
            raise InputError(f"the number of requests must be at least 1, not {max_requests}")
        reader = self.reader()
        entries = reader.entries()
        start = list(itertools.islice(entries, 1))
        if not (start and start[0].text and self.prompter):
            return hash_trace(reader, itertools.chain(start, entries), max_requests, as_in_the_whole)
        if self.options.new_turns:
            raise InputError(f"{reader.source}: new turns are for traces of hashes, and it holds text")

        def requests(kept: list[Entry]) -> Iterator[Request]:
            reader.report(kept)
            return requests_of(kept, reader)

        assert reader.block_size
        return text_trace(
            itertools.chain(start, entries), self.prompter, max_requests, reader.block_size, requests
        )

    def again(self, serials: Collection[int]) -> Iterator[tuple[int, Entry]]:
        """Some requests with their text, which a trace does not hold. The warnings were given before."""
        entries, wanted = enumerate(self.reader().entries()), set(serials)
        while wanted:
            with warnings.catch_warnings(action="ignore"):
                found = next((pair for pair in entries if pair[0] in wanted), None)
            if not found:
                raise InputError(f"{self.paths[0]}: it changed while it was read, or cannot be read twice")
            wanted.remove(found[0])
            yield found


@dataclass(frozen=True, slots=True)
class _Read:
    entry: Entry
    tokenized: Tokenized
    history: tuple[int, ...] | None
    is_first_turn: bool


def text_trace(
    entries: Iterable[Entry],
    prompter: Prompter,
    max_requests: int | None,
    block_size: int,
    requests: Callable[[list[Entry]], Iterable[Request]],
) -> Trace:
    numbered: Iterable[tuple[int, Entry]] = enumerate(entries)
    if max_requests:
        numbered = heapq.nsmallest(max_requests, numbered, key=lambda pair: pair[1].time)
    serials, texts = itertools.tee(numbered)
    tree, read, blocks, salted = TokenTree(), [], 0, 0
    for one, (serial, _) in zip(prompter.encoded(entry for _, entry in texts), serials, strict=True):
        if not 0 < len(one.prompt) <= limits.PROMPT_TOKENS:
            raise InputError(
                f"request {serial} has {len(one.prompt):,} tokens, and the limit is {limits.PROMPT_TOKENS:,}"
            )
        refuse_oversized(blocks := blocks + len(one.prompt) // block_size, "the trace's start already")
        salted += "cache_salt" in one.text.body
        read.append(
            _without_text(one, Tokenized(tree.add(np.append(one.prompt, one.reply)), len(one.reply), serial))
        )
    if salted:
        warn(f"{salted:,} requests have a cache_salt. It is left out, so the hits may be overstated.")
    read.sort(key=lambda one: one.entry.time)
    sessions = Sessions()
    kept = [
        one.entry
        if one.history is None
        else replace(one.entry, session=sessions.of(one.history, one.is_first_turn))
        for one in read
    ]
    return build_token_trace(list(requests(kept)), [one.tokenized for one in read], tree, block_size)


def _without_text(one: Encoded, tokenized: Tokenized) -> _Read:
    messages = one.text.chat["messages"] if one.text.chat and one.entry.session is None else None
    output = len(one.reply) or one.entry.output_length
    return _Read(
        replace(one.entry, input_length=len(one.prompt), output_length=output, text=None),
        tokenized,
        None if messages is None else history_of(messages),
        all(message["role"] != "assistant" for message in messages or ()),
    )
