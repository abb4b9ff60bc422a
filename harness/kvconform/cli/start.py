"""The `init` and `profile` commands, which write a user's first cases and model profile."""

import argparse
import json
import shlex
import warnings
from dataclasses import replace
from pathlib import Path
from typing import get_args

from kvconform.cases.workload import request_encoder_for
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, number
from kvconform.deployments.files.reading import SUPPORTED_FILES
from kvconform.deployments.files.startup_log import read_startup_log
from kvconform.engines.vllm.weight_counting import with_weights
from kvconform.errors import InputError, InputWarning
from kvconform.flags.parsing import TEMPLATE_FLAG, last_flag, parse_flags
from kvconform.models.describe import describe_model
from kvconform.models.hardware import hardware_option
from kvconform.models.profiles import is_profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.onboarding.cache_size import cache_keys, read_server_cache_size
from kvconform.onboarding.low_hits import low_hits_line
from kvconform.onboarding.production import production_lines
from kvconform.onboarding.sample import MAX_SAMPLE_REQUESTS
from kvconform.onboarding.starter import refuse_nonempty_folder, write_starter
from kvconform.onboarding.summary import summary_document, summary_report
from kvconform.onboarding.user_cases import (
    DraftedCase,
    UserLog,
    draft_generated_load,
    draft_logged_load,
    draft_served_sample,
)
from kvconform.onboarding.user_deployment import (
    DEFAULT_MODEL,
    InitOptions,
    UserDeployment,
    read_user_deployment,
    relative_to,
    release_of,
)
from kvconform.reports.text import terminal_lines
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.files import user_path
from kvconform.support.yaml_files import yaml_text
from kvconform.tokenization.sources import TraceSource
from kvconform.traces.readers.options import ReadOptions
from kvconform.weightless.protocol import Routing


def add_commands(commands: Commands) -> None:
    parser = command(commands, "init", _init)
    parser.add_argument(
        "folder",
        type=arguments.path,
        nargs="?",
        default=Path("cases"),
        help="The folder to write the cases to. Default: cases.",
    )
    add = parser.add_argument_group("the deployment").add_argument
    add(
        "--config",
        type=arguments.path,
        metavar="FILE",
        help=f"The file that you deploy with: {SUPPORTED_FILES}.",
    )
    add("--service", metavar="NAME", help="Which vLLM server to read, if the file has several.")
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="The value of a variable that the file uses but does not define.",
    )
    add(
        "--vllm-arg",
        action="append",
        default=[],
        metavar="ARG",
        help="A flag of vllm serve that wins over the file. Write it as --vllm-arg=ARG.",
    )
    add(
        "--model",
        help="A profile, a Hugging Face name or a model's folder. Default: the file's model, else "
        f"{DEFAULT_MODEL}.",
    )
    add(
        "--replicas",
        type=arguments.count,
        metavar="N",
        help="The number of replicas. Default: the file's, else 1.",
    )
    add(
        "--routing",
        choices=get_args(Routing),
        help="How requests are routed to replicas. Default: as in the file, else round_robin.",
    )
    add(
        "--hardware",
        metavar="GPU",
        help="The GPU's name, or a YAML file that describes it. Default: the file's GPU, else h100.",
    )
    add = (
        parser.add_argument_group("the size of the KV cache (without one of these, it is guessed)")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add(
        "--cache-tokens",
        type=number,
        metavar="N",
        help="The number of tokens that one engine's KV cache holds.",
    )
    add(
        "--startup-log",
        type=arguments.path,
        metavar="FILE",
        help="Read the size from what vLLM logged as it started.",
    )
    add("--vllm-url", metavar="URL", help="Read the size from a running server's /metrics.")
    arguments.add_tokenizer_folder(parser)
    arguments.add_trace_input(parser, required=False, model_flag="--trace-model", tokenizer=None)
    parser.add_argument(
        "--minutes",
        type=number,
        default=7,
        metavar="N",
        help="Take as much of the log as a gate with one seed runs in this time on two cores. Default: 7.",
    )
    parser.add_argument("--json", action="store_true", help="Print the deployment as it was read, as JSON.")

    parser = command(commands, "profile", _profile)
    parser.add_argument("model", help="A Hugging Face name, or a folder with config.json and the tokenizer.")
    parser.add_argument("--name", help="The profile's name, with which its case ids begin.")
    arguments.add_remote_code(parser)


def _init(args: argparse.Namespace) -> None:
    """Write a folder of cases from your deployment file and your log."""
    # The other commands take a profile as --tokenizer, so `init` accepts that too.
    if args.tokenizer and not args.model and is_profile(args.tokenizer):
        args.model = args.tokenizer
        args.tokenizer = None
    refuse_nonempty_folder(args.folder)
    user_deployment = read_user_deployment(_init_options(args))
    tokenizer = arguments.tokenizer_for(args, user_deployment.profile)
    cases: dict[str, DraftedCase] = {}
    cache: Document = {}
    lines = []
    describes_deployment = bool(
        user_deployment.engine_keys
        or user_deployment.options.logged_size
        or user_deployment.options.load_keys
        or args.cache_tokens
    )
    if describes_deployment or args.input:
        user_deployment = replace(user_deployment, profile=with_weights(user_deployment.profile, tokenizer))
        cache = cache_keys(
            user_deployment.engine(),
            int(args.cache_tokens or 0),
            user_deployment.options.logged_size,
            release_of(user_deployment),
        )
        log = _read_log(args, user_deployment, tokenizer) if args.input else None
        cases = _draft_cases(args, user_deployment, cache, log)
        labels = {"own-load": "Traffic", "own": "Served sample"}
        report = summary_report(user_deployment, cache, {labels[name]: case for name, case in cases.items()})
        if log and not args.json:
            comparison = production_lines(user_deployment, cache, log.trace)
            report = replace(report, summary=[*comparison, *low_hits_line(user_deployment, cache, log)])
        lines = [*terminal_lines(report), ""]
    warnings.simplefilter("ignore", InputWarning)  # The cases read the trace again, with the same warnings.
    ids = write_starter(
        args.folder, user_deployment, {name: case.document for name, case in cases.items()}, tokenizer
    )
    if args.json:
        print(json.dumps(summary_document(user_deployment, cache, cases.values()), indent=2))
        return
    cases_option = f" --cases {shlex.quote(str(args.folder))}" if args.folder != Path("cases") else ""
    print(*lines, f"Wrote {args.folder} with these cases:", *(f"  {name}" for name in ids), sep="\n")
    has_lmcache = describes_deployment and user_deployment.engine().deployment.needs_lmcache
    old, new = (",OLD_LMCACHE", ",NEW_LMCACHE") if has_lmcache else ("", "")
    print(f"To check their datasets: pytest -k {user_deployment.profile.name}{cases_option}")
    print(
        f"Next: kvconform gate {release_of(user_deployment) or 'OLD_VLLM'}{old} NEW_VLLM{new}{cases_option}"
    )


def _init_options(args: argparse.Namespace) -> InitOptions:
    """Validate the arguments of `init`, and return what they say about the deployment."""
    if not all("=" in assignment[1:] for assignment in args.set):
        raise InputError("--set takes NAME=VALUE, as in --set TP=2")
    if args.replicas and args.replicas > limits.REPLICAS:
        raise InputError(f"--replicas: over the limit of {limits.REPLICAS}. Give a smaller number.")
    if (args.set or args.service) and not args.config:
        raise InputError(
            "--set and --service go with --config FILE. Add the deployment file, or leave them out."
        )
    try:
        flags = parse_flags(args.vllm_arg, user_path)
    except InputError as error:
        raise InputError(f"--vllm-arg: {error}") from None
    logged_size = read_startup_log(args.startup_log) if args.startup_log else None
    return InitOptions(
        folder=args.folder,
        file=args.config,
        service=args.service,
        values=dict(assignment.lstrip("$").split("=", 1) for assignment in args.set),
        flags=flags,
        hardware=hardware_option(args.hardware) if args.hardware else None,
        model=args.model,
        logged_size=read_server_cache_size(args.vllm_url) if args.vllm_url else logged_size,
        trust_remote_code=args.trust_remote_code,
        has_startup_log=bool(args.startup_log),
        replicas=args.replicas,
        routing=args.routing,
    )


def _draft_cases(
    args: argparse.Namespace, user_deployment: UserDeployment, cache: Document, log: UserLog | None
) -> dict[str, DraftedCase]:
    """Return the cases on the user's deployment, by file name."""
    if not log:
        return {"own-load": draft_generated_load(user_deployment, cache)}
    return {
        "own-load": draft_logged_load(user_deployment, cache, log, args.minutes),
        "own": draft_served_sample(user_deployment, cache, log, args.max_samples or MAX_SAMPLE_REQUESTS),
    }


def _read_log(args: argparse.Namespace, user_deployment: UserDeployment, tokenizer: Tokenizer) -> UserLog:
    """Read the user's request log, rendered and tokenized as the deployment would do it."""
    source_keys = arguments.reader_options(args)
    deployment = user_deployment.engine().deployment
    flag = last_flag(deployment.flags, TEMPLATE_FLAG)
    template = args.chat_template or (user_path(flag.values[0]) if flag and flag.values else None)
    read_options = ReadOptions(**source_keys)
    encoder = request_encoder_for(
        replace(deployment, chat_template=template), read_options, lambda: tokenizer
    )
    source = TraceSource(args.input, read_options, encoder, deployment.served_names, "--trace-model")
    # With LoRA enabled, another model name in the log may be an adapter's, so its rows are kept.
    if not (read_options.model or deployment.takes_adapters):
        source = source.for_model(
            deployment.served_names or {user_deployment.model, *user_deployment.profile.served_names}
        )
    if source.options.model != read_options.model:
        names = source.options.models
        source_keys["model"] = list(names) if len(names) > 1 else names[0]
    trace = source.trace()
    keys: Document = {
        "source": {"file": [relative_to(args.folder, path) for path in args.input], **source_keys}
    }
    if trace.apis and "completions" not in trace.apis:
        # A mix of APIs is sent as chats, because every API but completions converts to chat.
        keys["api"] = "chat" if len(trace.apis) > 1 else next(iter(trace.apis))
    # An absolute path in the deployment's flags needs no key, because the cases find it through those flags.
    if template and (args.chat_template or not template.is_absolute()):
        keys["chat_template"] = relative_to(args.folder, template)
    return UserLog(trace, keys, source)


def _profile(args: argparse.Namespace) -> None:
    """Print a model profile, to save as NAME.profile.yaml beside your cases."""
    profile = describe_model(args.model, args.name, args.trust_remote_code)
    print(yaml_text(profile.as_document(Path()), block=True), end="")
