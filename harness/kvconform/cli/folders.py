"""The `materialize` and `verify` commands, which write and check case folders."""

import argparse
import json
from dataclasses import replace
from functools import partial

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.fixed import FixedShape
from kvconform.cases.folder import case_folders
from kvconform.cases.keys import DEFAULT_RATE_WINDOW_S
from kvconform.cases.loading import load_cases
from kvconform.cases.materialize import materialize_base_pair, materialize_case, materialize_fixed
from kvconform.cases.rules import FOLDER_RULES
from kvconform.cases.workload import load_workload
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count, number
from kvconform.errors import CheckFailure, InputError, warn
from kvconform.models.profiles import DEFAULT_MAX_MODEL_LEN, profile_for
from kvconform.models.tokenizer import load_tokenizer
from kvconform.reports.text import replace_unprintable
from kvconform.support.documents import Document, suggestion
from kvconform.support.wording import count_text


def add_commands(commands: Commands) -> None:
    kinds = arguments.command_group(
        commands, "materialize", "Write a case's requests to a case folder."
    ).add_subparsers(required=True, metavar="KIND")
    fixed = command(kinds, "fixed", _fixed)
    trace = command(kinds, "trace", _trace)
    case = command(kinds, "case", _case)

    fixed.add_argument("--model", required=True, help="A profile, a Hugging Face name or a model's folder.")
    fixed.add_argument(
        "--input-tokens", type=count, required=True, metavar="N", help="The length of each prompt."
    )
    fixed.add_argument("--requests", type=count, required=True, metavar="N", help="The number of requests.")
    fixed.add_argument(
        "--per-gpu-rate", type=number, required=True, metavar="R", help="Requests per second for each GPU."
    )
    fixed.add_argument(
        "--max-model-len",
        type=count,
        metavar="N",
        help=f"The limit on prompt plus output. Default: the profile's, else {DEFAULT_MAX_MODEL_LEN}.",
    )

    trace.add_argument(
        "--base-public",
        type=arguments.path,
        required=True,
        metavar="CSV",
        help="The requests as a CSV file for the Frontier simulator.",
    )
    trace.add_argument(
        "--base-private",
        type=arguments.path,
        required=True,
        metavar="JSONL",
        help="The same requests as JSONL, with their prompts.",
    )
    trace.add_argument(
        "--rate-window-s",
        type=number,
        default=DEFAULT_RATE_WINDOW_S,
        metavar="S",
        help="The seconds of one GPU's load that the trace stands for. Default: %(default)s.",
    )

    case.add_argument("case", type=arguments.path, metavar="CASE.yaml", help="The case file.")
    case.add_argument(
        "--id", help="Write only this case of a matrix. Without it, each goes into a folder named by its id."
    )
    case.add_argument(
        "--trace-dir",
        type=arguments.path,
        action="append",
        default=[],
        metavar="DIR",
        help="Look for public traces in this folder.",
    )
    case.add_argument(
        "--download", action="store_true", help="Fetch a public trace that is not on this machine."
    )

    for parser in (fixed, trace):
        parser.add_argument(
            "--output-tokens", type=count, required=True, metavar="N", help="The length of each output."
        )
        parser.add_argument("--tp", type=count, required=True, metavar="N", help="The tensor parallel size.")
    for parser in (fixed, case):
        arguments.add_tokenizer_folder(parser)
    for parser in (fixed, trace, case):
        parser.add_argument(
            "--output-root", type=arguments.path, required=True, metavar="DIR", help="The folder to write to."
        )

    command(commands, "verify", _verify).add_argument(
        "folder",
        type=arguments.path,
        metavar="DIR",
        help="A case folder, or the folder that a matrix wrote its cases to.",
    )


def _print_manifest(manifest: Document) -> None:
    print(json.dumps(manifest, sort_keys=True))


def _fixed(args: argparse.Namespace) -> None:
    """Write requests of one length that arrive at an even rate and share no prefix."""
    profile = profile_for(args.model)
    length = args.max_model_len or (profile.max_model_len if profile else DEFAULT_MAX_MODEL_LEN)
    shape = FixedShape(
        args.input_tokens, args.output_tokens, args.requests, args.per_gpu_rate, args.tp, length
    )
    if profile:
        tokenizer = arguments.tokenizer_for(args, profile)
    else:
        tokenizer = load_tokenizer(args.tokenizer or args.model, args.trust_remote_code)
    _print_manifest(materialize_fixed(shape, tokenizer, args.output_root))


def _trace(args: argparse.Namespace) -> None:
    """Write the requests of a Frontier CSV and its JSONL file, with another output length."""
    _print_manifest(
        materialize_base_pair(
            args.base_public,
            args.base_private,
            args.output_tokens,
            args.tp,
            args.rate_window_s,
            args.output_root,
        )
    )


def _case(args: argparse.Namespace) -> None:
    """Write the requests of each case in a case file."""
    all_cases = load_cases([args.case])
    cases = [case for case in all_cases if args.id in (None, case.id)]
    if not cases:
        ids = [case.id for case in all_cases]
        raise InputError(f"{args.case}: no case is named {args.id!r}. {suggestion(args.id, ids)}")
    # A case with a `load` does not keep its prompts' text, which a case folder needs.
    cases = [replace(case, load=None) for case in cases]
    # Every case is read before any is written, so that a bad case leaves no partial output.
    tokenizers = {
        profile: arguments.tokenizer_for(args, profile) for profile in {case.profile for case in cases}
    }
    access = TraceAccess(tuple(args.trace_dir), args.download)
    workloads = [load_workload(case, access, partial(tokenizers.__getitem__, case.profile)) for case in cases]
    for case, workload in zip(cases, workloads, strict=True):
        if workload.dropped:
            warn(f"{case.id}: dropped {count_text(workload.dropped, 'request')} over the model's length")
        root = args.output_root / case.id if len(cases) > 1 else args.output_root
        _print_manifest(materialize_case(case, workload, tokenizers[case.profile], root))


def _verify(args: argparse.Namespace) -> int:
    """Check that a case folder's files are well formed and agree with each other."""
    failed = False
    for folder in case_folders(args.folder):
        if folder.root != args.folder:
            print(f"{replace_unprintable(folder.root.name)}:")
        for name, rule in FOLDER_RULES.items():
            try:
                problems = list(rule(folder))
            except CheckFailure as failure:
                problems = [str(failure)]
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            print(
                f"FAILED {name}: {replace_unprintable(problems[0])}{more}" if problems else f"ok     {name}"
            )
            failed |= bool(problems)
    return int(failed)
