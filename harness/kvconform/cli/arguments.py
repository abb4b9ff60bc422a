"""Arguments that several commands take."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeAlias

from kvconform.cli.help import described
from kvconform.errors import InputError, warn
from kvconform.estimates.production import compare_prompts
from kvconform.models.profiles import Profile, load_profile
from kvconform.models.tokenizer import Tokenizer, profile_tokenizer
from kvconform.records.layout_file import read_layout
from kvconform.reports.production import prompts_line
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import user_path
from kvconform.support.outputs import refuse_clashes
from kvconform.tokenization.sources import TraceSource, named_prompter
from kvconform.traces.readers.folders import trace_files
from kvconform.traces.readers.formats import FORMATS
from kvconform.traces.readers.logs.envelopes import NAMED_FIELDS
from kvconform.traces.readers.options import ReadOptions
from kvconform.traces.readers.time_bases import TIME_UNITS
from kvconform.traces.trace import Trace

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], int | None]


def command(commands: Commands, name: str, handler: Handler) -> argparse.ArgumentParser:
    """Add a command, whose description is the handler's docstring."""
    parser = command_group(commands, name, handler.__doc__ or "")
    parser.set_defaults(handler=handler)
    return parser


def command_group(commands: Commands, name: str, description: str) -> argparse.ArgumentParser:
    """Add a command that has no handler, because it has commands of its own."""
    return described(commands.add_parser(name, help=description, allow_abbrev=False), description)


def path(text: str) -> Path:
    try:
        return user_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= limits.REQUESTS):
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 1 to {limits.REQUESTS:,}, not {text!r}"
        )
    return int(text)


def number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and positive, not {text!r}")
    return float(text)


def _named_field(text: str) -> tuple[str, str]:
    name, _, place = (part.strip() for part in text.partition("="))
    if not place:
        raise argparse.ArgumentTypeError("must be NAME=PATH, as in request=call.body")
    return name, place


def add_trace_input(
    parser: argparse.ArgumentParser,
    required: bool = True,
    model_flag: str = "--model",
    tokenizer: Literal["required", "optional"] | None = "optional",
) -> None:
    group = parser.add_argument_group("the trace")
    add = group.add_argument
    add(
        "-i",
        "--input",
        type=path,
        nargs="+",
        action="extend",
        required=required,
        metavar="PATH",
        help="The trace or the log of requests, as files or folders.",
    )
    add("--trace-format", choices=FORMATS, help="The input's format. Default: recognized from its fields.")
    add(
        "--trace-block-size",
        type=count,
        metavar="N",
        help="The tokens that one hash id stands for. Default: what the file or its format says.",
    )
    add(model_flag, dest="trace_model", metavar="NAME", help="Keep only this model's requests.")
    add("-n", "--max-samples", type=count, metavar="N", help="Keep only the first N requests.")
    add("--skip-bad-rows", action="store_true", help="Leave out rows that cannot be read, and count them.")
    add(
        "--trace-time-unit",
        choices=TIME_UNITS,
        help="The unit of the input's times. Default: that of its format.",
    )
    add(
        "--trace-new-turns",
        action=argparse.BooleanOptionalAction,
        help="Whether a session's rows hold only what is new in each turn.",
    )
    add(
        "--trace-field",
        type=_named_field,
        action="append",
        metavar="NAME=PATH",
        help="Where a log in your own format has a field, as in request=call.body. A * in the path "
        f"stands for each item of a list. The names are {', '.join(NAMED_FIELDS)}.",
    )
    add(
        "--trace-image-tokens",
        type=count,
        metavar="N",
        help="The tokens of each image. Default: from the image processor, else from the usage.",
    )
    add(
        "--chat-template",
        type=path,
        metavar="FILE",
        help="The Jinja template for messages. Default: the tokenizer's.",
    )
    if tokenizer:
        add(
            "--tokenizer",
            required=tokenizer == "required",
            metavar="NAME",
            help="The tokenizer for prompt text: a profile, a Hugging Face name or a folder.",
        )
        add_remote_code(parser)


def reader_options(args: argparse.Namespace) -> Document:
    options = {
        "format": args.trace_format,
        "block_size": args.trace_block_size,
        "model": args.trace_model,
        "skip_bad_rows": args.skip_bad_rows,
        "time_unit": args.trace_time_unit,
        "fields": dict(args.trace_field or ()),
        "image_tokens": args.trace_image_tokens,
    }
    turns = {} if args.trace_new_turns is None else {"new_turns": args.trace_new_turns}
    return {name: value for name, value in options.items() if value} | turns


def source_of(args: argparse.Namespace, server_adds_bos: bool = False) -> TraceSource:
    name: str = args.tokenizer or getattr(args, "profile", None) or ""
    options = ReadOptions(**reader_options(args))
    prompter = named_prompter(name, args.chat_template, options, args.trust_remote_code) if name else None
    return TraceSource(args.input, options, prompter and replace(prompter, server_adds_bos=server_adds_bos))


def read_trace(args: argparse.Namespace, output: Path | None = None) -> Trace:
    refuse_clashes([output], [*trace_files(args.input), *filter(None, [args.chat_template])])
    trace = source_of(args).trace(args.max_samples)
    if (prompts := compare_prompts(trace)) and prompts.cause:
        warn(prompts_line(prompts))
    return trace


def add_weightless_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--vllm", metavar="VERSION", help="Run this vLLM release, without weights.")
    add("--vllm-python", metavar="PATH", help="Run the vLLM of this environment, without weights.")


def add_remote_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="Let the tokenizer run its own code."
    )


def add_tokenizer_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer", metavar="[PROFILE=]FOLDER", help="Take the profile's tokenizer from this folder."
    )
    add_remote_code(parser)


def tokenizer_for(args: argparse.Namespace, profile: Profile) -> Tokenizer:
    folder = args.tokenizer and str(args.tokenizer).removeprefix(f"{profile.name}=")
    return profile_tokenizer(profile, folder, args.trust_remote_code)


def kv_bytes_per_token(args: argparse.Namespace, trace: Trace) -> int | None:
    """From --layout, else from --profile, else from an LMCache lookup log, which has one GPU's share."""
    if args.layout:
        return read_layout(args.layout).layout.kv_bytes_per_token
    if args.profile:
        return load_profile(args.profile).kv_bytes_per_token
    return trace.kv_bytes_per_token * args.tp if trace.kv_bytes_per_token and args.tp else None


def add_tensor_parallel_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tp",
        type=count,
        metavar="N",
        help="The tensor parallel size of the server that wrote an LMCache lookup log. Sizes in GiB need it.",
    )
