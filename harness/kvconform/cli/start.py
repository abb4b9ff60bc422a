"""init and profile."""

import argparse
import json
import shlex
import warnings
from dataclasses import replace
from pathlib import Path
from typing import get_args

from kvconform.cases.workload import prompter_for
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, number
from kvconform.deployments.files.reading import KINDS
from kvconform.deployments.files.startup_log import read_startup_log
from kvconform.engines.vllm.weight_counting import with_weights
from kvconform.errors import InputError, InputWarning
from kvconform.flags.parsing import TEMPLATE_FLAG, last_of, parse_flags
from kvconform.models.describe import describe_model
from kvconform.models.hardware import hardware_option
from kvconform.models.profiles import is_profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.onboarding.cache_size import cache_keys, figures_of_server
from kvconform.onboarding.production import production_lines
from kvconform.onboarding.sample import MOST_REQUESTS
from kvconform.onboarding.starter import refuse_taken, write_starter
from kvconform.onboarding.summary import account, account_as_document
from kvconform.onboarding.user_cases import DraftedCase, UserLog, generated_load, logged_load, served_sample
from kvconform.onboarding.user_deployment import (
    DEFAULT_MODEL,
    InitOptions,
    UserDeployment,
    relative_to,
    release_of,
    team_of,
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
    add("--config", type=arguments.path, metavar="FILE", help=f"The file that you deploy with: {KINDS}.")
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
    add("--cache-tokens", type=number, metavar="N", help="The tokens that one engine's KV cache holds.")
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
        help="Take as much of the log as a gate runs in this time on two cores. Default: 7.",
    )
    parser.add_argument("--json", action="store_true", help="Print the deployment as it was read, as JSON.")

    parser = command(commands, "profile", _profile)
    parser.add_argument("model", help="A Hugging Face name, or a folder with config.json and the tokenizer.")
    parser.add_argument("--name", help="The profile's name, with which its case ids begin.")
    arguments.add_remote_code(parser)


def _init(args: argparse.Namespace) -> None:
    """Write a folder of cases from your deployment file and your log."""
    if args.tokenizer and not args.model and is_profile(args.tokenizer):  # as the other commands take it
        args.model, args.tokenizer = args.tokenizer, None
    refuse_taken(args.folder)
    team = team_of(_told(args))
    tokenizer = arguments.tokenizer_for(args, team.profile)
    cases: dict[str, DraftedCase] = {}
    cache: Document = {}
    lines, is_theirs = [], bool(team.keys or team.told.figures or team.told.load_keys or args.cache_tokens)
    if is_theirs or args.input:
        team = replace(team, profile=with_weights(team.profile, tokenizer))
        cache = cache_keys(team.engine(), int(args.cache_tokens or 0), team.told.figures, release_of(team))
        log = _log(args, team, tokenizer) if args.input else None
        cases = _own_cases(args, team, cache, log)
        labels = {"own-load": "Traffic", "own": "Served sample"}
        report = account(team, cache, {labels[name]: one for name, one in cases.items()})
        compared = production_lines(team, cache, log.trace) if log else []
        lines = [*terminal_lines(replace(report, summary=compared)), ""]
    warnings.simplefilter("ignore", InputWarning)  # the cases read the trace again
    ids = write_starter(args.folder, team, {name: one.document for name, one in cases.items()}, tokenizer)
    if args.json:
        print(json.dumps(account_as_document(team, cache, cases.values()), indent=2))
        return
    where = f" --cases {shlex.quote(str(args.folder))}" if args.folder != Path("cases") else ""
    print(*lines, f"Wrote {args.folder} with these cases:", *(f"  {name}" for name in ids), sep="\n")
    has_lmcache = is_theirs and team.engine().deployment.needs_lmcache
    old, new = (f",{side}_LMCACHE" * has_lmcache for side in ("OLD", "NEW"))
    print(f"To check their datasets: pytest -k {team.profile.name}{where}")
    print(f"Next: kvconform gate {release_of(team) or 'OLD_VLLM'}{old} NEW_VLLM{new}{where}")


def _told(args: argparse.Namespace) -> InitOptions:
    if not all("=" in one[1:] for one in args.set):
        raise InputError("--set takes NAME=VALUE")
    if args.replicas and args.replicas > limits.REPLICAS:
        raise InputError(f"--replicas: over the limit of {limits.REPLICAS}")
    if (args.set or args.service) and not args.config:
        raise InputError("--set and --service go with --config FILE")
    try:
        flags = parse_flags(args.vllm_arg, user_path)
    except InputError as error:
        raise InputError(f"--vllm-arg: {error}") from None
    figures = read_startup_log(args.startup_log) if args.startup_log else None
    return InitOptions(
        folder=args.folder,
        file=args.config,
        service=args.service,
        values=dict(one.lstrip("$").split("=", 1) for one in args.set),
        flags=flags,
        hardware=hardware_option(args.hardware) if args.hardware else None,
        model=args.model,
        figures=figures_of_server(args.vllm_url) if args.vllm_url else figures,
        trust_remote_code=args.trust_remote_code,
        has_a_log=bool(args.startup_log),
        replicas=args.replicas,
        routing=args.routing,
    )


def _own_cases(
    args: argparse.Namespace, team: UserDeployment, cache: Document, log: UserLog | None
) -> dict[str, DraftedCase]:
    if not log:
        return {"own-load": generated_load(team, cache)}
    return {
        "own-load": logged_load(team, cache, log, args.minutes),
        "own": served_sample(team, cache, log, args.max_samples or MOST_REQUESTS),
    }


def _log(args: argparse.Namespace, team: UserDeployment, tokenizer: Tokenizer) -> UserLog:
    options, deployment = arguments.reader_options(args), team.engine().deployment
    flag = last_of(deployment.flags, TEMPLATE_FLAG)
    template = args.chat_template or (user_path(flag.values[0]) if flag and flag.values else None)
    read = ReadOptions(**options)
    prompter = prompter_for(replace(deployment, chat_template=template), read, lambda: tokenizer)
    source = TraceSource(args.input, read, prompter, deployment.served_names, "--trace-model")
    if not (read.model or deployment.takes_adapters):  # another name may be an adapter's
        source = source.for_model(deployment.served_names or {team.model, *team.profile.served_names})
    if source.options.model != read.model:
        options["model"] = list(names) if len(names := source.options.models) > 1 else names[0]
    trace = source.trace()
    keys: Document = {"source": {"file": [relative_to(args.folder, path) for path in args.input], **options}}
    if trace.apis and "completions" not in trace.apis:  # every other API's requests can be sent as chats
        keys["api"] = "chat" if len(trace.apis) > 1 else next(iter(trace.apis))
    if template and (args.chat_template or not template.is_absolute()):  # else the file leads to it
        keys["chat_template"] = relative_to(args.folder, template)
    return UserLog(trace, keys)


def _profile(args: argparse.Namespace) -> None:
    """Print a model profile, to save as NAME.profile.yaml beside your cases."""
    profile = describe_model(args.model, args.name, args.trust_remote_code)
    print(yaml_text(profile.as_document(Path()), block=True), end="")
