"""estimate and summarize-log."""

import argparse
import json

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count, number
from kvconform.errors import InputError, warn
from kvconform.estimates.lmcache import MODES
from kvconform.estimates.releases import CHUNK_SIZE, unknown_release_notes
from kvconform.estimates.tiers import chunks_in, estimate
from kvconform.models.profiles import load_profile
from kvconform.support.documents import Document, json_text, read_json
from kvconform.targets.logs import summarize_log


def add_commands(commands: Commands) -> None:
    parser = command(commands, "estimate", _estimate)
    arguments.add_trace_input(parser)
    add = parser.add_argument
    add("--block-size", type=count, metavar="N", help="the engine's; default: the release's, or 16")
    add("--output-len", type=count, metavar="N", help="in place of the trace's output lengths")
    add("--vllm", metavar="VERSION")
    add("--num-blocks", type=count, metavar="N", help="as vLLM counts them; default: ample room")
    add("--no-prefix-caching", action="store_true", help="vLLM's own cache is off")
    add("--lmcache", metavar="VERSION")
    add("--lmcache-mode", choices=MODES, default="server", help="default: %(default)s")
    add("--chunk-size", type=count, metavar="N", help=f"default: a lookup log's own, or {CHUNK_SIZE}")
    capacity = parser.add_mutually_exclusive_group()
    capacity.add_argument(
        "--num-chunks", type=count, metavar="N", help="LMCache's capacity; default: ample room"
    )
    capacity.add_argument("--lmcache-gib", type=number, metavar="X", help="the same in GiB")
    add("--profile", metavar="NAME", help="the model whose KV --lmcache-gib holds; default: the lookup log's")
    add("--json", action="store_true", help="print each request's hit too")

    parser = command(commands, "summarize-log", _summarize_log)
    parser.add_argument("log")
    parser.add_argument(
        "--summary-json",
        type=arguments.path,
        metavar="FILE",
        help="the output of `estimate --json`, to compare",
    )
    parser.add_argument(
        "--chunk-size", type=count, metavar="N", help=f"LMCache's; default: the estimate's, or {CHUNK_SIZE}"
    )


def _estimate(args: argparse.Namespace) -> None:
    """Estimate each request's hit, for the ideal cache or for the releases named."""
    trace = arguments.read_trace(args)
    chunk_size = args.chunk_size or trace.chunk_size or CHUNK_SIZE
    num_chunks = args.num_chunks
    if args.lmcache_gib:
        kv_bytes = load_profile(args.profile).kv_bytes_per_token if args.profile else trace.kv_bytes_per_token
        if not kv_bytes:
            raise InputError(
                "--lmcache-gib needs the size of a token's KV, and this trace does not give it. "
                "Add --profile."
            )
        num_chunks = chunks_in(args.lmcache_gib, kv_bytes, chunk_size)
    result = estimate(
        trace.with_output_length(args.output_len) if args.output_len else trace,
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
        print(
            json.dumps(
                document | ({"chunk_size": chunk_size, "num_chunks": num_chunks} if args.lmcache else {})
            )
        )
        return
    caches = []
    if args.vllm:
        caches.append(f"vLLM {args.vllm} ({args.num_blocks or 'ample'} blocks of {result.block_size})")
    if args.lmcache:
        caches.append(f"LMCache {args.lmcache} ({num_chunks or 'ample'} chunks of {chunk_size})")
    print(" in front of ".join(caches) or f"Ideal cache (blocks of {result.block_size})")
    print(f"{len(trace):,} requests, {result.prompt_tokens:,} prompt tokens")
    print(f"{result.hit_tokens:,} hit tokens ({result.hit_tokens / result.prompt_tokens:.1%})")
    if len(tiers) > 1:
        print(
            f"vLLM's own cache finds {sum(tiers['local']):,}, and LMCache reports {sum(tiers['external']):,}"
        )


def _summarize_log(args: argparse.Namespace) -> None:
    """Sum the hits in a vLLM scheduler log or an LMCache log."""
    total = external = None
    chunk_size = args.chunk_size
    if args.summary_json:
        stated = read_json(args.summary_json)
        try:
            total = stated["estimated_prefix_reuse"]["hit_tokens"]
            external = stated.get("external", {"hit_tokens": total})["hit_tokens"]
        except (KeyError, TypeError):
            total = None
        if type(total) is not int or type(external) is not int:
            raise InputError(
                f"{args.summary_json}: no whole number at estimated_prefix_reuse.hit_tokens. "
                "`kvconform estimate --json` writes one."
            )
        chunk_size = chunk_size or stated.get("chunk_size")
        if not isinstance(chunk_size, int | None):
            raise InputError(f"{args.summary_json}: chunk_size is not a whole number")
    print(json_text(summarize_log(args.log, total, external, chunk_size or CHUNK_SIZE)), end="")
