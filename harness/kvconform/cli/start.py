"""init and profile."""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

from kvconform.cases import sample as samples
from kvconform.cases.starter import length_for, own_trace_case, relative_to, write_starter
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, number
from kvconform.deployments.features import deployment_of, tier_in
from kvconform.errors import InputWarning
from kvconform.flags.parsing import TEMPLATE_FLAG, Flag, last_of, local_folder, read_config
from kvconform.models.describe import describe_model
from kvconform.models.profiles import Profile, is_profile, load_profile, profile_for
from kvconform.models.shape import unusual_layers
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.documents import Document
from kvconform.support.files import user_path
from kvconform.support.yaml_files import yaml_text
from kvconform.texts.prompts import Prompter
from kvconform.texts.sources import Source
from kvconform.traces.readers.reader import ReadOptions

_ROOM_FOR_STATES = 2**14


def add_commands(commands: Commands) -> None:
    parser = command(commands, "init", _init)
    parser.add_argument(
        "folder", type=arguments.path, nargs="?", default=Path("cases"), help="default: cases"
    )
    parser.add_argument(
        "--model", help="a profile, a hub name or a model's folder; default: the config's, else qwen30"
    )
    parser.add_argument(
        "--config", type=arguments.path, metavar="FILE", help="your file for `vllm serve --config`"
    )
    arguments.add_tokenizer_folder(parser)
    arguments.add_trace_input(parser, required=False, model_flag="--trace-model", tokenizer=None)
    parser.add_argument(
        "--cache-tokens",
        type=number,
        metavar="N",
        help="production's cache, to scale to the sample; default: one that gives 90%% of the ideal hits",
    )

    parser = command(commands, "profile", _profile)
    parser.add_argument("model", help="a hub name, or a folder with config.json and the tokenizer")
    parser.add_argument("--name", help="the profile's name, which starts its test ids")
    arguments.add_remote_code(parser)


def _init(args: argparse.Namespace) -> None:
    """Write a starter cases folder, with a fair sample of your trace or chat log if you give one."""
    if args.tokenizer and not args.model and is_profile(args.tokenizer):  # as the other commands take it
        args.model, args.tokenizer = args.tokenizer, None
    flags = read_config(args.config) if args.config else ()
    profile = _profile_named(args.model or _model_in(flags, args.config) or "qwen30", args.trust_remote_code)
    tokenizer = arguments.tokenizer_for(args, profile)
    own, told = _own_case(args, profile, tokenizer, flags) if args.input else (None, [])
    warnings.simplefilter("ignore", InputWarning)  # the case reads the trace again
    ids = write_starter(args.folder, profile, own, args.config, tokenizer)
    print(f"Wrote {args.folder} with these cases and their snapshots:", *ids, sep="\n  ")
    cases = f" --cases {args.folder}" if args.folder != Path("cases") else ""
    print(*told, f"Next: kvconform gate OLD_VLLM NEW_VLLM{cases}", sep="\n")


def _model_in(flags: tuple[Flag, ...], config: Path | None) -> str | None:
    if not (config and (flag := last_of(flags, "--model")) and flag.values):
        return None
    name = local_folder(config.parent, flag.values[0])
    built_in = profile_for(name)
    return built_in.name if built_in and not is_profile(name) else name


def _template_in(flags: tuple[Flag, ...]) -> Path | None:
    flag = last_of(flags, TEMPLATE_FLAG)
    return user_path(flag.values[0]) if flag and flag.values else None


def _profile_named(model: str, trust_remote_code: bool) -> Profile:
    return load_profile(model) if is_profile(model) else describe_model(model, None, trust_remote_code)


def _own_case(
    args: argparse.Namespace, profile: Profile, tokenizer: Tokenizer, flags: tuple[Flag, ...]
) -> tuple[Document, list[str]]:
    options = arguments.reader_options(args)
    template = args.chat_template or _template_in(flags)
    source = Source(args.input, ReadOptions(**options), Prompter(lambda: tokenizer, template))
    trace = source.trace()
    deployment = replace(deployment_of(profile, {}, None, flags), tier=tier_in(flags))
    profile = replace(profile, max_model_len=deployment.longest_request)
    sample = samples.fair_sample(
        trace, min(args.max_samples or samples.MOST_REQUESTS, samples.MOST_REQUESTS), profile.max_model_len
    )
    whole_cache = int(args.cache_tokens or 0) or samples.ample_cache_tokens(trace)
    scaled = samples.scaled_cache_tokens(whole_cache, trace, sample.trace)
    least = 2 * length_for(sample, profile) + (_ROOM_FOR_STATES if unusual_layers(profile.config) else 0)
    cache_bytes = max(scaled, least) * deployment.bytes_per_token_on_a_gpu
    case = own_trace_case(args.folder, args.input, options, sample, cache_bytes, profile)
    if (tier := deployment.tier) and not tier.kind.has_own_server and (whole_tier := deployment.tier_tokens):
        tier_tokens = samples.scaled_cache_tokens(whole_tier, trace, sample.trace)
        case[tier.kind.key] = {"num_tokens": max(tier_tokens, least)}
    if trace.tokens and not args.trace_new_turns:
        ((_, first),) = source.again([0])
        case |= {"api": first.text.api} if first.text and first.text.api != "completions" else {}
    if template and (args.chat_template or not template.is_absolute()):  # else the config leads to it
        case["chat_template"] = relative_to(args.folder, template)
    raised = ", and raised to hold its longest request" if scaled < least else ""
    return case, [
        f"The sample has {len(sample.trace):,} of {len(trace):,} requests. Its ideal hit rate is "
        f"{samples.ideal_rate(sample.trace):.1%}, and the whole trace's is {samples.ideal_rate(trace):.1%}.",
        f"Its cache holds {max(scaled, least):,} tokens, scaled from {whole_cache:,}{raised}. "
        "--cache-tokens N gives production's.",
    ]


def _profile(args: argparse.Namespace) -> None:
    """Print a model profile, to save as NAME.profile.yaml beside your cases."""
    profile = describe_model(args.model, args.name, args.trust_remote_code)
    print(yaml_text(profile.as_document(Path()), block=True), end="")
