"""From a case to its requests: source, synthesis, window, output override, length policy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec.structs import asdict

from kvconform.cases import keys
from kvconform.cases.base_pair import base_trace, read_base_pair
from kvconform.cases.case import Case
from kvconform.cases.downloads import TraceAccess, check_sha256, pinned_file
from kvconform.cases.fixed import FixedShape
from kvconform.cases.rows import CaseRow
from kvconform.deployments.deployment import Deployment
from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokenizer, profile_tokenizer
from kvconform.support.documents import Document
from kvconform.support.files import file_sha256
from kvconform.tokenization.conversations import tool_conversations
from kvconform.tokenization.images import ImageSizes
from kvconform.tokenization.prompts import EncodedRequest, RequestEncoder
from kvconform.tokenization.sources import TraceSource, text_trace
from kvconform.traces.generators import GENERATORS
from kvconform.traces.readers.entries import Entry
from kvconform.traces.readers.folders import PathLike
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.readers.text_formats import TEXT_BLOCK_SIZE
from kvconform.traces.readers.values import BadRow
from kvconform.traces.sampling import session_places
from kvconform.traces.synthesis import synthesize
from kvconform.traces.trace import Ints, Request, Trace, build_trace


@dataclass(frozen=True)
class Workload:
    trace: Trace = field(repr=False)
    source_indices: list[int] = field(repr=False)
    dropped: int = 0
    base_rows: list[CaseRow] | None = field(default=None, repr=False)
    """Where the prompts come with the source: all of its rows, to be picked by `source_indices`."""
    texts: list[EncodedRequest] | None = field(default=None, repr=False)
    """Where the case sends its source's own text: each request's."""


def fixed_shape(case: Case, fixed: keys.FixedKeys) -> FixedShape:
    return FixedShape(**asdict(fixed), tp=case.deployment.tp, max_model_len=case.deployment.longest_request)


def prompter_for(
    deployment: Deployment, options: ReadOptions, find_tokenizer: Callable[[], Tokenizer]
) -> RequestEncoder:
    return RequestEncoder(
        find_tokenizer,
        deployment.chat_template,
        deployment.rendering,
        longest=deployment.longest_request,
        image_sizes=ImageSizes(options.image_tokens, deployment.image_processor),
    )


def load_workload(
    case: Case, access: TraceAccess, find_tokenizer: Callable[[], Tokenizer] | None = None
) -> Workload:
    """The tokenizer is asked for only if the source holds text."""
    try:
        prompter = RequestEncoder(find_tokenizer or (lambda: profile_tokenizer(case.profile)))
        if case.reads_text:
            options = case.source if isinstance(case.source, ReadOptions) else ReadOptions()
            prompter = replace(
                prompter_for(case.deployment, options, prompter.find_tokenizer),
                api=case.api,
                server_adds_bos=case.server_adds_bos,
            )
        return _load(case, access, prompter)
    except InputError as error:
        raise type(error)(f"{case.path}: {error}") from None


def _load(case: Case, access: TraceAccess, prompter: RequestEncoder) -> Workload:
    steps, base_rows = case.requests, None
    read_again: Callable[[list[int]], Iterable[tuple[int, Entry]]] | None = None
    if isinstance(steps, keys.FixedKeys):
        trace = fixed_shape(case, steps).trace()
        return Workload(trace, list(range(len(trace))))
    match case.source:
        case keys.GeneratedSource(generator=keys.TOOLS_GENERATOR, parameters=parameters):
            trace, read_again = _generated_conversations(parameters, prompter)
        case keys.GeneratedSource(generator=name, parameters=parameters):
            trace = GENERATORS[name](**parameters)
        case keys.InlineSource() as inline:
            trace = _inline_trace(inline)
        case keys.FileSource() as source:
            files = TraceSource(
                _files(source, case, access),
                source,
                prompter if case.reads_text else None,
                case.deployment.served_names,
                "`model` in the case's source",
            )
            trace, read_again = files.trace(_requests_needed(steps), as_in_the_whole=True), files.again
        case _:
            base_rows = read_base_pair(*case.source_files)
            trace = base_trace(base_rows)
    if steps.synthesize:
        trace = synthesize(trace, **steps.synthesize)
    if steps.output_tokens:
        trace = trace.with_output_length(steps.output_tokens)
    window = _window(trace, steps.window)
    longest = case.deployment.longest_request
    fits = trace.fits(longest)[window]
    dropped = int((~fits).sum())
    if dropped and (steps.over_length != "drop" or not fits.any()):
        advice = " `over_length: drop` leaves them out." if fits.any() else ""
        raise InputError(
            f"{dropped} of {len(window)} requests are over the model's length of {longest} "
            f"tokens, the first being request {window[~fits][0]}.{advice}"
        )
    if case.load and case.load.warmup >= (sent := min(int(fits.sum()), case.load.max_requests or len(fits))):
        raise InputError(f"load.warmup: it leaves none of the {sent:,} requests to be counted")
    trace, indices = trace.select(window[fits]), window[fits].tolist()
    if not (case.sends_its_text and read_again and trace.tokens):
        return Workload(trace.in_blocks(), indices, dropped, base_rows)
    if case.load:  # it takes only the sharing, which the trace has to the token
        return Workload(trace, indices, dropped)
    serials = trace.tokens.serials.tolist()
    entries = dict(read_again(serials))
    return Workload(
        trace, indices, dropped, texts=list(prompter.encoded(entries[serial] for serial in serials))
    )


def _generated_conversations(
    parameters: Document, prompter: RequestEncoder
) -> tuple[Trace, Callable[[list[int]], Iterable[tuple[int, Entry]]]]:
    try:
        entries = [prompter.prompted(entry) for entry in tool_conversations(**parameters)]
    except BadRow as error:
        raise InputError(f"source: {error}") from None

    def requests(kept: list[Entry]) -> list[Request]:
        return [Request(one.time, one.input_length, one.output_length, (), one.session) for one in kept]

    return text_trace(entries, prompter, None, TEXT_BLOCK_SIZE, requests), lambda _: enumerate(entries)


def _files(source: keys.FileSource, case: Case, access: TraceAccess) -> list[PathLike]:
    paths = case.source_files
    if source.url and source.sha256:
        paths = [pinned_file(source.url, source.sha256, access)]
    elif source.sha256:
        if len(paths) > 1:
            raise InputError("source.sha256: pins one file, but several are given")
        check_sha256(paths[0], file_sha256(paths[0]), source.sha256)
    return list(paths)


def _requests_needed(steps: keys.TraceKeys) -> int | None:
    """None where the case needs its whole source."""
    window = steps.window
    if steps.synthesize or not window.requests or window.start_s or window.end_s or window.sessions:
        return None
    return window.skip + window.requests


def _inline_trace(source: keys.InlineSource) -> Trace:
    requests = []
    for index, row in enumerate(source.requests):
        length, ids = row.input_length, row.hash_ids
        if len(ids) > (blocks := -(-length // source.block_size)):
            raise InputError(f"source.requests.{index}: {length} tokens have {blocks} blocks, not {len(ids)}")
        requests.append(Request(row.timestamp / 1000, length, row.output_length, ids, row.session_id))
    return build_trace(sorted(requests, key=lambda request: request.arrival), source.block_size)


def _window(trace: Trace, window: keys.WindowKey) -> Ints:
    elapsed = np.round(trace.arrivals - trace.arrivals.min(), 9)
    inside = np.flatnonzero((elapsed >= (window.start_s or 0)) & (elapsed < (window.end_s or np.inf)))
    if window.sessions:
        places = session_places(trace.sessions[inside], window.seed)
        if (count := places.max(initial=-1) + 1) < window.sessions:
            raise InputError(f"window: it holds {count} sessions, fewer than {window.sessions}")
        inside = inside[places < window.sessions]
    kept = inside[window.skip :][: window.requests]
    if len(kept) < (wanted := window.requests or 1):
        raise InputError(
            f"window: it holds {len(kept)} requests, fewer than {wanted}. "
            f"The source has {len(trace)} over {elapsed.max():g} s."
        )
    return kept
