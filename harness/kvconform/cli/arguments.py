"""The command-line arguments that several commands share, and the code that reads them."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeAlias

from kvconform.cli.help import add_help_text
from kvconform.errors import InputError, warn
from kvconform.estimates.production import compare_prompts
from kvconform.models.profiles import Profile, load_profile
from kvconform.models.tokenizer import Tokenizer, profile_tokenizer
from kvconform.options import number_or_nan
from kvconform.records.layout_file import read_layout
from kvconform.reports.production import prompts_line
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import user_path
from kvconform.support.outputs import refuse_clashes
from kvconform.tokenization.sources import TraceSource, encoder_for_tokenizer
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
    """Add a command that has no handler, because it has subcommands."""
    return add_help_text(commands.add_parser(name, help=description, allow_abbrev=False), description)


def path(text: str) -> Path:
    """Parse an argument as a path, with ~ expanded."""
    try:
        return user_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    """Parse an argument as a whole number of at least 1."""
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= limits.REQUESTS):
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 1 to {limits.REQUESTS:,}, not {text!r}"
        )
    return int(text)


def number(text: str) -> float:
    """Parse an argument as a finite number above 0."""
    if not 0 < number_or_nan(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and positive, not {text!r}")
    return float(text)


def _named_field(text: str) -> tuple[str, str]:
    """Parse the NAME=PATH of --trace-field."""
    name, _, field_path = (part.strip() for part in text.partition("="))
    if not field_path:
        raise argparse.ArgumentTypeError("must be NAME=PATH, as in request=call.body")
    return name, field_path


def add_trace_input(
    parser: argparse.ArgumentParser,
    required: bool = True,
    model_flag: str = "--model",
    tokenizer: Literal["required", "optional"] | None = "optional",
    count_flags: Sequence[str] = ("-n", "--max-samples"),
) -> None:
    """Add -i and the options that say how to read a trace or a request log."""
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
        help="The number of tokens per hash id. Default: what the file or its format says.",
    )
    add(model_flag, dest="trace_model", metavar="NAME", help="Keep only this model's requests.")
    add(*count_flags, type=count, metavar="N", help="Keep only the first N requests.")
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
        help="The number of tokens per image. Default: from the image processor, else from the usage.",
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
    """Return the trace options that the user gave, under their names in a case's `source`."""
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


def trace_source(args: argparse.Namespace, server_adds_bos: bool = False) -> TraceSource:
    """Return the TraceSource that -i, the trace options and the tokenizer describe."""
    name: str = args.tokenizer or getattr(args, "profile", None) or ""
    options = ReadOptions(**reader_options(args))
    if not name:
        return TraceSource(args.input, options, None)
    encoder = encoder_for_tokenizer(name, args.chat_template, options, args.trust_remote_code)
    return TraceSource(args.input, options, replace(encoder, server_adds_bos=server_adds_bos))


def read_trace(args: argparse.Namespace, output: Path | None = None) -> Trace:
    """Read the trace of -i, after checking that `output` would not replace an input.

    It warns if the prompt lengths do not agree with the usage in the log.
    """
    refuse_clashes([output], [*trace_files(args.input), *filter(None, [args.chat_template])])
    trace = trace_source(args).trace(args.max_samples)
    if (prompts := compare_prompts(trace)) and prompts.cause:
        warn(prompts_line(prompts))
    return trace


def add_weightless_engine(parser: argparse.ArgumentParser) -> None:
    """Add --vllm and --vllm-python, of which the user must give one."""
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
    """Return a profile's tokenizer, from the folder of --tokenizer if that was given."""
    folder = str(args.tokenizer).removeprefix(f"{profile.name}=") if args.tokenizer else None
    return profile_tokenizer(profile, folder, args.trust_remote_code)


def kv_bytes_per_token(args: argparse.Namespace, trace: Trace) -> int | None:
    """Return the bytes of KV per token over all GPUs, or None if nothing gives them.

    They come from --layout, else from --profile, else from an LMCache lookup log. That log has one GPU's
    share, so it also needs --tp.
    """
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
