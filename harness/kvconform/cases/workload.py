"""Building a case's requests from its source, with its synthesis, output length, window and length limit."""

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
from kvconform.cases.transfer_params import with_safe_params
from kvconform.deployments.deployment import Deployment
from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokenizer, profile_tokenizer
from kvconform.support.documents import Document
from kvconform.support.files import file_sha256
from kvconform.support.wording import count_text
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
from kvconform.traces.sampling import shuffled_session_positions
from kvconform.traces.scaling import scale_users
from kvconform.traces.synthesis import synthesize
from kvconform.traces.trace import Ints, Request, Trace, build_trace, encode_transfer_params

_ONE_AT_A_TIME_GAP_S = 10_000.0  # No request takes this long on the virtual clock.


@dataclass(frozen=True)
class Workload:
    """A case's requests as a trace, with their indices in the source and any prompts that the source has."""

    trace: Trace = field(repr=False)
    source_indices: list[int] = field(repr=False)
    dropped: int = 0
    """The number of requests that were dropped for exceeding the maximum model length."""
    base_rows: list[CaseRow] | None = field(default=None, repr=False)
    """For a base pair, all of its rows with their prompts. `source_indices` selects the ones to send."""
    texts: list[EncodedRequest] | None = field(default=None, repr=False)
    """Each request's text and tokens, if the case sends the text of its source."""
    copies: list[int] = field(default_factory=list, repr=False)
    """With `load.scale`, the copy of the source that each request belongs to."""
    notes: tuple[str, ...] = ()


def fixed_shape(case: Case, fixed: keys.FixedKeys) -> FixedShape:
    return FixedShape(**asdict(fixed), tp=case.deployment.tp, max_model_len=case.deployment.longest_request)


def request_encoder_for(
    deployment: Deployment, options: ReadOptions, find_tokenizer: Callable[[], Tokenizer]
) -> RequestEncoder:
    """Return an encoder that renders and tokenizes requests as this deployment does."""
    return RequestEncoder(
        find_tokenizer,
        deployment.chat_template,
        deployment.rendering,
        max_model_len=deployment.longest_request,
        image_sizes=ImageSizes(options.image_tokens, deployment.image_processor),
    )


def load_workload(
    case: Case, access: TraceAccess, find_tokenizer: Callable[[], Tokenizer] | None = None
) -> Workload:
    """Build a case's requests. `find_tokenizer` is called only if the source holds text."""
    return with_load_applied(load_source_workload(case, access, find_tokenizer), case)


def with_load_applied(workload: Workload, case: Case) -> Workload:
    """Return the workload at the case's `load.scale`, after checking that the warm-up leaves some of it."""
    if not case.load:
        return workload
    if case.is_one_at_a_time:
        arrivals = _ONE_AT_A_TIME_GAP_S * np.arange(len(workload.trace))
        workload = replace(workload, trace=replace(workload.trace, arrivals=arrivals))
    try:
        if case.load.scale != 1:
            workload = _scaled(workload, case.load.scale)
        load = case.load.at_scale()
        sent = min(len(workload.trace), load.max_requests or len(workload.trace))
        if load.warmup >= sent:
            raise InputError(
                f"load.warmup: it leaves none of the {sent:,} requests to be counted. Use a shorter warm-up."
            )
    except InputError as error:
        raise InputError(f"{case.path}: {error}") from None
    return workload


def _scaled(workload: Workload, scale: float) -> Workload:
    scaled = scale_users(workload.trace, scale)
    if scaled.shared_share:
        note = f"system prompts, which are {scaled.shared_share:.1%} of the prompt tokens"
    else:
        note = "nothing, because no prefix is common to enough sessions to count as a system prompt"
    return replace(
        workload,
        trace=scaled.trace,
        source_indices=np.array(workload.source_indices)[scaled.originals].tolist(),
        copies=scaled.copies.tolist(),
        notes=(*workload.notes, *([f"The users that load.scale adds share {note}."] if scale > 1 else [])),
    )


def load_source_workload(
    case: Case, access: TraceAccess, find_tokenizer: Callable[[], Tokenizer] | None = None
) -> Workload:
    """Build a case's requests as they are before `load.scale`."""
    try:
        encoder = _encoder_of(case, find_tokenizer or (lambda: profile_tokenizer(case.profile)))
        workload = _build_workload(case, access, encoder)
        trace, notes = with_safe_params(workload.trace)
        return replace(workload, trace=trace, notes=notes)
    except InputError as error:
        raise type(error)(f"{case.path}: {error}") from None


def file_source(
    case: Case, access: TraceAccess, find_tokenizer: Callable[[], Tokenizer]
) -> TraceSource | None:
    """Return the files whose requests a case sends as they are, or None if it generates or resamples them."""
    is_resampled = isinstance(case.requests, keys.TraceKeys) and case.requests.synthesize
    if is_resampled or not isinstance(case.source, keys.FileSource):
        return None
    return _trace_source(case.source, case, access, _encoder_of(case, find_tokenizer))


def _encoder_of(case: Case, find_tokenizer: Callable[[], Tokenizer]) -> RequestEncoder:
    if not case.reads_text:
        return RequestEncoder(find_tokenizer)
    options = case.source if isinstance(case.source, ReadOptions) else ReadOptions()
    encoder = request_encoder_for(case.deployment, options, find_tokenizer)
    return replace(encoder, api=case.api, server_adds_bos=case.server_adds_bos)


def _trace_source(
    source: keys.FileSource, case: Case, access: TraceAccess, encoder: RequestEncoder
) -> TraceSource:
    return TraceSource(
        _source_paths(source, case, access),
        source,
        encoder if case.reads_text else None,
        case.deployment.served_names,
        "`model` in the case's source",
    )


def _build_workload(case: Case, access: TraceAccess, encoder: RequestEncoder) -> Workload:
    trace_keys = case.requests
    base_rows = None
    read_again: Callable[[list[int]], Iterable[tuple[int, Entry]]] | None = None
    if isinstance(trace_keys, keys.FixedKeys):
        trace = fixed_shape(case, trace_keys).trace()
        return Workload(trace, list(range(len(trace))))
    match case.source:
        case keys.GeneratedSource(generator=keys.TOOLS_GENERATOR, parameters=parameters):
            trace, read_again = _generated_conversations(parameters, encoder)
        case keys.GeneratedSource(generator=name, parameters=parameters):
            trace = GENERATORS[name](**parameters)
        case keys.InlineSource() as inline:
            trace = _inline_trace(inline)
        case keys.FileSource() as source:
            files = _trace_source(source, case, access, encoder)
            trace = files.trace(_requests_needed(trace_keys), sessions_from_whole_source=True)
            read_again = files.reread
        case _:
            base_rows = read_base_pair(*case.source_files)
            trace = base_trace(base_rows)
    if trace_keys.synthesize:
        trace = synthesize(trace, **trace_keys.synthesize)
    if trace_keys.output_tokens:
        trace = trace.with_output_length(trace_keys.output_tokens)
    window = _window_indices(trace, trace_keys.window)
    max_length = case.deployment.longest_request
    fits = trace.fits(max_length)[window]
    dropped = int((~fits).sum())
    if dropped and (trace_keys.over_length != "drop" or not fits.any()):
        if fits.any():
            advice = "Add `over_length: drop` to the case to leave them out."
        else:
            advice = "Use shorter requests, or a larger max_model_len."
        raise InputError(
            f"{dropped} of {len(window)} requests are over the model's length of {max_length} "
            f"tokens, the first being request {window[~fits][0]}. {advice}"
        )
    trace = trace.select(window[fits])
    indices = window[fits].tolist()
    if not (case.sends_source_text and read_again and trace.tokens):
        return Workload(trace.without_token_paths(), indices, dropped, base_rows)
    if case.load:
        # A simulation needs no text, since the trace has the shared prefixes to the exact token.
        return Workload(trace, indices, dropped)
    serials = trace.tokens.serials.tolist()
    entries = dict(read_again(serials))
    return Workload(
        trace, indices, dropped, texts=list(encoder.encode(entries[serial] for serial in serials))
    )


def _generated_conversations(
    parameters: Document, encoder: RequestEncoder
) -> tuple[Trace, Callable[[list[int]], Iterable[tuple[int, Entry]]]]:
    """Generate tool-calling conversations.

    Return their trace, and a function that reads their entries again.
    """
    try:
        entries = [encoder.render(entry) for entry in tool_conversations(**parameters)]
    except BadRow as error:
        raise InputError(f"source: {error}") from None

    def requests(kept: list[Entry]) -> list[Request]:
        return [Request(turn.time, turn.input_length, turn.output_length, (), turn.session) for turn in kept]

    return text_trace(entries, encoder, None, TEXT_BLOCK_SIZE, requests), lambda _: enumerate(entries)


def _source_paths(source: keys.FileSource, case: Case, access: TraceAccess) -> list[PathLike]:
    """Return the source's files, after checking any SHA-256 that the case pins."""
    paths = case.source_files
    if source.url and source.sha256:
        paths = [pinned_file(source.url, source.sha256, access)]
    elif source.sha256:
        if len(paths) > 1:
            raise InputError(
                "source.sha256: pins one file, but several are given. Remove it, or give one file."
            )
        check_sha256(paths[0], file_sha256(paths[0]), source.sha256)
    return list(paths)


def _requests_needed(steps: keys.TraceKeys) -> int | None:
    """Return how many requests must be read from the start of the source, or None for all of them."""
    window = steps.window
    if steps.synthesize or not window.requests or window.start_s or window.end_s or window.sessions:
        return None
    return window.skip + window.requests


def _inline_trace(source: keys.InlineSource) -> Trace:
    requests = []
    for index, row in enumerate(source.requests):
        length, ids = row.input_length, row.hash_ids
        blocks = -(-length // source.block_size)
        if len(ids) > blocks:
            raise InputError(
                f"source.requests.{index}: {length} tokens have {blocks} blocks, not {len(ids)}. "
                "Give at most one entry of hash_ids per block."
            )
        params = encode_transfer_params(row.kv_transfer_params)
        requests.append(
            Request(
                row.timestamp / 1000, length, row.output_length, ids, row.session_id, transfer_params=params
            )
        )
    return build_trace(sorted(requests, key=lambda request: request.arrival), source.block_size)


def _window_indices(trace: Trace, window: keys.WindowKey) -> Ints:
    """Return the indices of the requests that the case's `window` key selects."""
    elapsed = np.round(trace.arrivals - trace.arrivals.min(), 9)
    inside = np.flatnonzero((elapsed >= (window.start_s or 0)) & (elapsed < (window.end_s or np.inf)))
    if window.sessions:
        sample_order = shuffled_session_positions(trace.sessions[inside], window.seed)
        count = sample_order.max(initial=-1) + 1
        if count < window.sessions:
            raise InputError(
                f"window: it holds {count_text(count, 'session')}, fewer than {window.sessions}. "
                "Lower window.sessions, or widen the time window."
            )
        inside = inside[sample_order < window.sessions]
    kept = inside[window.skip :][: window.requests]
    wanted = window.requests or 1
    if len(kept) < wanted:
        raise InputError(
            f"window: it holds {count_text(len(kept), 'request')}, fewer than {wanted}. "
            f"The source has {len(trace)} requests over {elapsed.max():g} s. Choose a window within that."
        )
    return kept
