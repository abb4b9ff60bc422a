"""The `estimate` and `summarize-log` commands, which give a trace's hits without starting an engine."""

import argparse
import json
import math

import msgspec
import numpy as np

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count, number
from kvconform.engines.logs import summarize_log
from kvconform.errors import InputError, warn
from kvconform.estimates.estimate import LMCACHE, Estimate, estimate, estimate_layout
from kvconform.estimates.lmcache import MODES, lmcache_layout
from kvconform.models.shape import chunks_that_fit
from kvconform.records.layout_file import LayoutFile, read_layout
from kvconform.releases import CHUNK_SIZE, parse_version, unknown_release_notes
from kvconform.support.documents import Document, json_text, read_json
from kvconform.support.wording import count_text
from kvconform.traces.trace import Trace


def add_commands(commands: Commands) -> None:
    parser = command(commands, "estimate", _estimate)
    arguments.add_trace_input(parser)
    add = parser.add_argument
    add(
        "--block-size",
        type=count,
        metavar="N",
        help="The engine's block size. Default: the release's, else 16.",
    )
    add("--output-len", type=count, metavar="N", help="Replace the trace's output lengths.")
    add("--vllm", metavar="VERSION", help="Follow this vLLM release's rules.")
    add(
        "--layout",
        type=arguments.path,
        metavar="FILE",
        help="Take the KV cache's layout from the output of `kvconform layout --json`.",
    )
    add(
        "--num-blocks",
        type=count,
        metavar="N",
        help="The number of KV cache blocks, as vLLM counts them. Default: the layout's, else unbounded.",
    )
    add("--no-prefix-caching", action="store_true", help="Assume that vLLM's prefix caching is off.")
    add("--lmcache", metavar="VERSION", help="Follow this LMCache release's rules.")
    add("--lmcache-mode", choices=MODES, default="server", help="Where LMCache runs. Default: %(default)s.")
    add(
        "--chunk-size",
        type=count,
        metavar="N",
        help=f"The number of tokens per LMCache chunk. Default: a lookup log's, else {CHUNK_SIZE}.",
    )
    capacity = parser.add_mutually_exclusive_group()
    capacity.add_argument(
        "--num-chunks", type=count, metavar="N", help="LMCache's capacity in chunks. Default: unbounded."
    )
    capacity.add_argument("--lmcache-gib", type=number, metavar="X", help="LMCache's capacity in GiB.")
    add(
        "--profile", metavar="NAME", help="The model whose KV fills --lmcache-gib. Default: the lookup log's."
    )
    arguments.add_tensor_parallel_size(parser)
    add("--json", action="store_true", help="Print JSON, with each request's hit.")

    parser = command(commands, "summarize-log", _summarize_log)
    parser.add_argument("log", help="The log of vLLM's scheduler or of LMCache.")
    parser.add_argument(
        "--summary-json",
        type=arguments.path,
        metavar="FILE",
        help="Compare the hits with this output of `estimate --json`.",
    )
    parser.add_argument(
        "--chunk-size",
        type=count,
        metavar="N",
        help=f"The number of tokens per LMCache chunk. Default: the estimate's, else {CHUNK_SIZE}.",
    )


def _estimate(args: argparse.Namespace) -> None:
    """Estimate each request's hit, in an ideal cache or by the rules of the releases that you name."""
    layout_file = read_layout(args.layout) if args.layout else None
    trace = arguments.read_trace(args)
    trace = trace.with_output_length(args.output_len) if args.output_len else trace
    chunk_size = args.chunk_size or trace.chunk_size or CHUNK_SIZE
    num_chunks = args.num_chunks
    if args.lmcache_gib:
        kv_bytes = arguments.kv_bytes_per_token(args, trace)
        if not kv_bytes:
            if trace.kv_bytes_per_token:
                raise InputError(
                    "--lmcache-gib: the log gives only one GPU's share of the KV. "
                    "Give --tp N with the server's tensor parallel size, even if that is 1."
                )
            raise InputError(
                "--lmcache-gib needs the size of a token's KV, and this trace does not give it. "
                "Add --profile or --layout."
            )
        num_chunks = chunks_that_fit(args.lmcache_gib, kv_bytes, chunk_size)
    if layout_file:
        args.vllm = args.vllm or layout_file.vllm
        args.num_blocks = args.num_blocks or layout_file.layout.num_blocks
        trace = _drop_too_long(trace, layout_file.layout.max_model_len)
        result = _estimate_from_layout(trace, layout_file, args, chunk_size, num_chunks)
    else:
        result = estimate(
            trace,
            block_size=args.block_size,
            vllm=args.vllm,
            num_blocks=args.num_blocks,
            prefix_caching=not args.no_prefix_caching,
            lmcache=args.lmcache,
            num_chunks=num_chunks,
            chunk_size=chunk_size,
            lmcache_mode=args.lmcache_mode,
        )
    for note in unknown_release_notes(args.vllm, args.lmcache):
        warn(note)

    tiers = {
        name: hits
        for name, hits in (("local", result.local), ("external", result.external))
        if args.lmcache and hits
    }
    if args.json:
        document: Document = {"estimated_prefix_reuse": result.as_json(), "block_size": result.block_size}
        document |= {name: {"hit_tokens": sum(hits), "per_request": hits} for name, hits in tiers.items()}
        if args.lmcache:
            document |= {"chunk_size": chunk_size, "num_chunks": num_chunks}
        print(json.dumps(document))
        return
    caches = []
    if args.vllm:
        caches.append(f"vLLM {args.vllm} ({args.num_blocks or 'unlimited'} blocks of {result.block_size})")
    if args.lmcache:
        caches.append(f"LMCache {args.lmcache} ({num_chunks or 'unlimited'} chunks of {chunk_size})")
    print(" in front of ".join(caches) or f"Ideal cache (blocks of {result.block_size})")
    print(f"{count_text(len(trace), 'request')}, {result.prompt_tokens:,} prompt tokens")
    print(f"{result.hit_tokens:,} hit tokens ({result.hit_tokens / result.prompt_tokens:.1%})")
    if len(tiers) > 1:
        print(
            f"vLLM's own cache finds {sum(tiers['local']):,} tokens, "
            f"and LMCache reports {sum(tiers['external']):,}"
        )


def _drop_too_long(trace: Trace, max_model_len: int | None) -> Trace:
    """Return the requests that fit in `max_model_len`. A server rejects the others before they are cached."""
    fits = trace.fits(max_model_len or math.inf)
    if not fits.any():
        raise InputError(
            f"every request is over the layout's length of {max_model_len:,} tokens. "
            "Make the layout again with a larger --vllm-arg=--max-model-len=N."
        )
    if not fits.all():
        warn(
            f"left out {(~fits).sum():,} requests that are over the layout's length of "
            f"{max_model_len:,} tokens, because a server would reject them"
        )
    return trace.select(np.flatnonzero(fits))


def _estimate_from_layout(
    trace: Trace, layout_file: LayoutFile, args: argparse.Namespace, chunk_size: int, num_chunks: int | None
) -> Estimate:
    """Estimate the hits for the KV cache layout of --layout, with the other options applied on top."""
    if args.block_size not in (None, layout_file.layout.block_size):
        raise InputError(
            f"--block-size: the layout has blocks of {layout_file.layout.block_size} tokens. "
            "Leave --block-size out, or make a layout with that block size."
        )
    if num_chunks and not args.lmcache:
        raise InputError(
            "--num-chunks and --lmcache-gib describe LMCache, so name its release too, with --lmcache VERSION"
        )
    if parse_version(args.vllm).public != parse_version(layout_file.vllm).public:
        warn(
            f"the layout is that of vLLM {layout_file.vllm}, and {args.vllm} may make another. "
            f"Run `kvconform layout --vllm {args.vllm} --json` for its layout."
        )
    layout = msgspec.structs.replace(
        layout_file.layout,
        num_blocks=args.num_blocks,
        prefix_caching=layout_file.layout.prefix_caching and not args.no_prefix_caching,
        tiers=(lmcache_layout(args.lmcache, chunk_size, num_chunks, args.lmcache_mode),)
        if args.lmcache
        else (),
    )
    return estimate_layout(trace, layout, args.vllm, LMCACHE if args.lmcache else None)


def _summarize_log(args: argparse.Namespace) -> None:
    """Sum the hits in a vLLM scheduler log or an LMCache log."""
    total = external = None
    chunk_size = args.chunk_size
    if args.summary_json:
        summary = read_json(args.summary_json)
        try:
            total = summary["estimated_prefix_reuse"]["hit_tokens"]
            external = summary.get("external", {"hit_tokens": total})["hit_tokens"]
        except (KeyError, TypeError):
            total = None
        if type(total) is not int or type(external) is not int:
            raise InputError(
                f"{args.summary_json}: no whole number at estimated_prefix_reuse.hit_tokens. "
                "`kvconform estimate --json` writes one."
            )
        chunk_size = chunk_size or summary.get("chunk_size")
        if not isinstance(chunk_size, int | None):
            raise InputError(
                f"{args.summary_json}: chunk_size is not a whole number. "
                "Write the file again with `kvconform estimate --json`."
            )
    print(json_text(summarize_log(args.log, total, external, chunk_size or CHUNK_SIZE)), end="")
