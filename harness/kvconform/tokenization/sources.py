"""Any source as a Trace, with or without text."""

import heapq
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from kvconform.errors import InputError, warn
from kvconform.models.profiles import IMAGE_PROCESSOR_FILE, profile_for
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support import limits
from kvconform.support.documents import read_json
from kvconform.support.files import user_path
from kvconform.tokenization.images import ImageSizes
from kvconform.tokenization.prompts import EncodedRequest, RequestEncoder
from kvconform.tokenization.sessions import SessionFinder, history_of
from kvconform.traces.paths import TokenTree
from kvconform.traces.readers import hash_trace, requests_of
from kvconform.traces.readers.entries import Entry, TentativeSession
from kvconform.traces.readers.folders import PathLike
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.readers.reader import TraceReader
from kvconform.traces.trace import Request, RequestTokens, Trace, build_token_trace, refuse_oversized


def load_trace(
    paths: PathLike | Iterable[PathLike],
    *,
    format: str | None = None,
    block_size: int | None = None,
    model: str | None = None,
    max_requests: int | None = None,
    skip_bad_rows: bool = False,
    time_unit: str | None = None,
    new_turns: bool | None = None,
    fields: dict[str, str] | None = None,
    image_tokens: int | None = None,
    tokenizer: PathLike | None = None,
    chat_template: PathLike | None = None,
    trust_remote_code: bool = False,
) -> Trace:
    """Read files or folders as one trace: filter by `model`, sort by time, keep the first `max_requests`.

    Files that hold text need a `tokenizer`: a profile, a hub name or a folder.
    """
    options = ReadOptions(
        format, block_size, model, skip_bad_rows, time_unit, new_turns, fields, image_tokens
    )
    template = user_path(chat_template) if chat_template else None
    prompter = named_prompter(tokenizer, template, options, trust_remote_code) if tokenizer else None
    return TraceSource(
        [paths] if isinstance(paths, str | os.PathLike) else list(paths), options, prompter
    ).trace(max_requests)


def named_prompter(
    name: PathLike, template: Path | None, options: ReadOptions, trust_remote_code: bool
) -> RequestEncoder:
    """For a tokenizer as a user names it, where there is no deployment."""
    profile, own = profile_for(os.fspath(name)), Path(name, IMAGE_PROCESSOR_FILE)
    processor = profile.image_processor if profile else read_json(own) if own.is_file() else None
    return RequestEncoder(
        lambda: load_tokenizer(name, trust_remote_code),
        template,
        image_sizes=ImageSizes(options.image_tokens, processor),
    )


@dataclass(frozen=True)
class TraceSource:
    paths: list[PathLike]
    options: ReadOptions
    prompter: RequestEncoder | None
    aliases: Collection[str] = ()
    model_option: str = "--model"
    """How the user selects a model where this source was named."""

    def reader(self) -> TraceReader:
        on_text = self.prompter.prompted if self.prompter else None
        return TraceReader(self.paths, self.options, on_text, self.aliases, self.model_option)

    def for_model(self, served: Collection[str]) -> "TraceSource":
        """Return the source with only the served model's rows, if it also has rows for other models.

        A gateway may log a model's name after its provider's, as in `hosted_vllm/NAME`.
        """
        counts = self.reader().model_counts()
        named = sorted(filter(None, counts))
        own = tuple(name for name in named if any(f"/{name}".endswith(f"/{one}") for one in served))
        if len(own) in (0, len(named)):
            return self
        warn(
            f"{self.paths[0]}: it has requests for {len(named)} models. kvconform keeps the "
            f"{sum(counts[name] for name in own):,} of {counts.total():,} requests that are for "
            f"{' or '.join(own)}, which the deployment serves. To keep another model's, give "
            f"{self.model_option}."
        )
        return replace(self, options=replace(self.options, model=own))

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
    tokenized: RequestTokens
    history: tuple[int, ...] | None
    is_first_turn: bool
    api: str


def text_trace(
    entries: Iterable[Entry],
    prompter: RequestEncoder,
    max_requests: int | None,
    block_size: int,
    requests: Callable[[list[Entry]], Iterable[Request]],
) -> Trace:
    numbered: Iterable[tuple[int, Entry]] = enumerate(entries)
    if max_requests:
        numbered = heapq.nsmallest(max_requests, numbered, key=lambda pair: pair[1].time)
    serials, texts = itertools.tee(numbered)
    tree, read, blocks = TokenTree(), [], 0
    for one, (serial, _) in zip(prompter.encoded(entry for _, entry in texts), serials, strict=True):
        if not 0 < len(one.prompt) <= limits.PROMPT_TOKENS:
            raise InputError(
                f"request {serial} has {len(one.prompt):,} tokens, and the limit is {limits.PROMPT_TOKENS:,}"
            )
        refuse_oversized(blocks := blocks + len(one.prompt) // block_size, "the trace's start already")
        path = tree.add(np.append(one.prompt, one.reply), one.entry.scope)
        read.append(_without_text(one, RequestTokens(path, len(one.reply), serial), prompter.longest))
    read.sort(key=lambda one: one.entry.time)
    sessions, uses = SessionFinder(), Counter(one.entry.session for one in read)
    kept = [
        one.entry
        if one.history is None or (one.entry.session and uses[one.entry.session] > 1)
        else structs.replace(one.entry, session=sessions.of(one.history, one.is_first_turn))
        for one in read
    ]
    trace = build_token_trace(list(requests(kept)), [one.tokenized for one in read], tree, block_size)
    return replace(trace, apis=frozenset(one.api for one in read))


def _without_text(one: EncodedRequest, tokenized: RequestTokens, longest: int | None) -> _Read:
    entry, length = one.entry, len(one.prompt)
    is_unnamed = entry.session is None or isinstance(entry.session, TentativeSession)
    messages = one.text.chat["messages"] if one.text.chat and is_unnamed else None
    output = len(one.reply) or entry.output_length
    if one.text.kept and longest and length < longest:  # a server then ends it at its own length
        output = min(output, longest - length)
    if entry.logged_length and (other := entry.other_logged_length):
        entry = structs.replace(
            entry, logged_length=min(entry.logged_length, other, key=lambda one: abs(one - length))
        )
    return _Read(
        structs.replace(entry, input_length=length, output_length=output, text=None),
        replace(tokenized, reply=output) if output < tokenized.reply else tokenized,
        None if messages is None else history_of(messages),
        all(message["role"] != "assistant" for message in messages or ()),
        one.text.api,
    )
