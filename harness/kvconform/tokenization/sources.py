"""Reads trace files and request logs as a Trace, and tokenizes them if they hold text."""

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
from kvconform.traces.readers import build_hash_trace, requests_from_entries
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
    encoder = encoder_for_tokenizer(tokenizer, template, options, trust_remote_code) if tokenizer else None
    return TraceSource(
        [paths] if isinstance(paths, str | os.PathLike) else list(paths), options, encoder
    ).trace(max_requests)


def encoder_for_tokenizer(
    name: PathLike, template: Path | None, options: ReadOptions, trust_remote_code: bool
) -> RequestEncoder:
    """Return a RequestEncoder for a tokenizer that the user named, for use without a deployment."""
    profile = profile_for(os.fspath(name))
    processor_file = Path(name, IMAGE_PROCESSOR_FILE)
    if profile:
        processor = profile.image_processor
    else:
        processor = read_json(processor_file) if processor_file.is_file() else None
    return RequestEncoder(
        lambda: load_tokenizer(name, trust_remote_code),
        template,
        image_sizes=ImageSizes(options.image_tokens, processor),
    )


@dataclass(frozen=True)
class TraceSource:
    """The files of a trace or a request log, with the options and the encoder to read them."""

    paths: list[PathLike]
    options: ReadOptions
    encoder: RequestEncoder | None
    aliases: Collection[str] = ()
    """The names under which one model is served."""
    model_option: str = "--model"
    """The flag or case key with which the user selects a model, for use in messages."""
    ignores_scopes: bool = False

    def reader(self) -> TraceReader:
        on_text = self.encoder.render if self.encoder else None
        return TraceReader(
            self.paths, self.options, on_text, self.aliases, self.model_option, self.ignores_scopes
        )

    def for_model(self, served: Collection[str]) -> "TraceSource":
        """Return the source with only the served model's rows, if it also has rows for other models.

        A gateway may log a model's name after its provider's, as in `hosted_vllm/NAME`.
        """
        counts = self.reader().model_counts()
        named = sorted(filter(None, counts))
        matching = tuple(
            name for name in named if any(f"/{name}".endswith(f"/{served_name}") for served_name in served)
        )
        if len(matching) in (0, len(named)):
            return self
        warn(
            f"{self.paths[0]}: the log has requests for {len(named)} models. kvconform keeps the "
            f"{sum(counts[name] for name in matching):,} of {counts.total():,} requests that are for "
            f"{' or '.join(matching)}, which the deployment serves. To keep another model's, give "
            f"{self.model_option}."
        )
        return replace(self, options=replace(self.options, model=matching))

    def trace(self, max_requests: int | None = None, sessions_from_whole_source: bool = False) -> Trace:
        """Read the files as a Trace, and keep only the first `max_requests` by time.

        With `sessions_from_whole_source`, no sessions are inferred for a trace of hashes if any of its rows
        names a session, even a row that is not kept.
        """
        if max_requests is not None and max_requests < 1:
            raise InputError(f"the number of requests must be at least 1, not {max_requests}")
        reader = self.reader()
        entries = reader.entries()
        start = list(itertools.islice(entries, 1))
        if not (start and start[0].text and self.encoder):
            return build_hash_trace(
                reader, itertools.chain(start, entries), max_requests, sessions_from_whole_source
            )
        if self.options.new_turns:
            raise InputError(
                f"{reader.source}: this file holds text, and new turns are only for traces of hashes. "
                "Remove --trace-new-turns, or new_turns in a case."
            )

        def requests(kept: list[Entry]) -> Iterator[Request]:
            reader.report(kept)
            return requests_from_entries(kept, reader)

        assert reader.block_size
        return text_trace(
            itertools.chain(start, entries), self.encoder, max_requests, reader.block_size, requests
        )

    def reread(self, serials: Collection[int]) -> Iterator[tuple[int, Entry]]:
        """Read the files again, and yield the requests with these serial numbers, including their text.

        A Trace holds no text. Warnings are suppressed, because the first reading gave them.
        """
        entries = enumerate(self.reader().entries())
        wanted = set(serials)
        while wanted:
            with warnings.catch_warnings(action="ignore"):
                found = next((pair for pair in entries if pair[0] in wanted), None)
            if not found:
                raise InputError(
                    f"{self.paths[0]}: the file changed while it was read, or cannot be read twice. "
                    "Copy it to a regular file, and read the copy."
                )
            wanted.remove(found[0])
            yield found


@dataclass(frozen=True, slots=True)
class _TokenizedEntry:
    """What is kept of a request once it is tokenized and its text is dropped."""

    entry: Entry
    tokenized: RequestTokens
    history: tuple[int, ...] | None
    is_first_turn: bool
    api: str


def text_trace(
    entries: Iterable[Entry],
    encoder: RequestEncoder,
    max_requests: int | None,
    block_size: int,
    requests: Callable[[list[Entry]], Iterable[Request]],
) -> Trace:
    """Tokenize rendered entries and return their Trace, with sessions inferred where the log has none."""
    numbered: Iterable[tuple[int, Entry]] = enumerate(entries)
    if max_requests:
        numbered = heapq.nsmallest(max_requests, numbered, key=lambda pair: pair[1].time)
    serials, texts = itertools.tee(numbered)
    tree = TokenTree()
    tokenized = []
    blocks = 0
    for request, (serial, _) in zip(encoder.encode(entry for _, entry in texts), serials, strict=True):
        if not 0 < len(request.prompt) <= limits.PROMPT_TOKENS:
            raise InputError(
                f"request {serial} has {len(request.prompt):,} tokens, and the limit is "
                f"{limits.PROMPT_TOKENS:,}. Remove it from the log."
            )
        blocks += len(request.prompt) // block_size
        refuse_oversized(blocks, "the part of the trace that was read so far")
        path = tree.add(np.append(request.prompt, request.reply), request.entry.scope)
        tokenized.append(
            _drop_text(request, RequestTokens(path, len(request.reply), serial), encoder.max_model_len)
        )
    tokenized.sort(key=lambda request: request.entry.time)
    sessions = SessionFinder()
    uses = Counter(request.entry.session for request in tokenized)
    kept = [
        request.entry
        if request.history is None or (request.entry.session and uses[request.entry.session] > 1)
        else structs.replace(request.entry, session=sessions.assign(request.history, request.is_first_turn))
        for request in tokenized
    ]
    trace = build_token_trace(
        list(requests(kept)), [request.tokenized for request in tokenized], tree, block_size
    )
    return replace(
        trace,
        apis=frozenset(request.api for request in tokenized),
        has_cache_scopes=len({entry.scope for entry in kept}) > 1,
    )


def retokenized(trace: Trace, entries: Iterable[tuple[int, Entry]], encoder: RequestEncoder) -> Trace:
    """Return a trace of text with other prompts. `entries` has each request's index and rendered entry."""
    assert trace.tokens
    indices, texts = itertools.tee(entries)
    tree = TokenTree()
    found = {}
    for request, (index, _) in zip(encoder.encode(entry for _, entry in texts), indices, strict=True):
        path = tree.add(np.append(request.prompt, request.reply), request.entry.scope)
        reply_length = min(len(request.reply), int(trace.tokens.replies[index]))
        found[index] = (
            len(request.prompt),
            RequestTokens(path, reply_length, int(trace.tokens.serials[index])),
        )
    lengths, tokenized = zip(*(found[index] for index in range(len(trace))), strict=True)
    rows = zip(
        trace.arrivals.tolist(), lengths, trace.output_lengths.tolist(), trace.sessions.tolist(), strict=True
    )
    requests = [Request(arrival, length, output, (), session) for arrival, length, output, session in rows]
    rebuilt = build_token_trace(requests, tokenized, tree, trace.block_size)
    return replace(
        trace, input_lengths=rebuilt.input_lengths, nodes=rebuilt.nodes, tokens=rebuilt.tokens, logged=None
    )


def _drop_text(
    request: EncodedRequest, tokenized: RequestTokens, max_model_len: int | None
) -> _TokenizedEntry:
    """Return what a Trace needs of a tokenized request, so that its text can be freed."""
    entry = request.entry
    length = len(request.prompt)
    is_unnamed = entry.session is None or isinstance(entry.session, TentativeSession)
    messages = request.text.chat["messages"] if request.text.chat and is_unnamed else None
    output = len(request.reply) or entry.output_length
    if request.text.truncation and max_model_len and length < max_model_len:
        # A server ends a truncated request's output at its --max-model-len.
        output = min(output, max_model_len - length)
    if entry.logged_length and (other := entry.other_logged_length):
        entry = structs.replace(
            entry, logged_length=min(entry.logged_length, other, key=lambda logged: abs(logged - length))
        )
    return _TokenizedEntry(
        structs.replace(entry, input_length=length, output_length=output, text=None),
        replace(tokenized, reply_length=output) if output < tokenized.reply_length else tokenized,
        None if messages is None else history_of(messages),
        all(message["role"] != "assistant" for message in messages or ()),
        request.text.api,
    )
