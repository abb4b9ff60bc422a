"""The `layout` command, which shows the KV cache layout that a release makes of a model and its flags."""

import argparse
from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.cli.arguments import Commands, add_weightless_engine, command, count, number
from kvconform.deployments.deployment import MEMORY_FLAG
from kvconform.deployments.features import apply_case_features, build_deployment
from kvconform.engines.choice import choose_engine_to_start
from kvconform.engines.vllm.launch import standalone_server
from kvconform.errors import warn
from kvconform.estimates.coverage import why_not_modelled
from kvconform.flags.parsing import Flag, merge_flags, parse_flags, resolve_draft_model, resolve_local_folder
from kvconform.models.describe import describe_config
from kvconform.models.hardware import DEFAULT_HARDWARE, hardware_option
from kvconform.models.profiles import is_profile, load_profile
from kvconform.models.shape import gib_to_bytes
from kvconform.records.layout_file import SCHEMA, LayoutFile
from kvconform.reports.layout import layout_report
from kvconform.reports.text import terminal_lines
from kvconform.support.documents import json_text
from kvconform.support.files import user_path


def add_commands(commands: Commands) -> None:
    parser = command(commands, "layout", _layout)
    add_weightless_engine(parser)
    add = parser.add_argument
    add(
        "--profile",
        required=True,
        metavar="P",
        help="A profile, a model's config.json, or a folder that has one.",
    )
    add(
        "--vllm-arg",
        action="append",
        default=[],
        metavar="ARG",
        help="A flag of vllm serve. Write it as --vllm-arg=ARG.",
    )
    add(
        "--hardware",
        default=DEFAULT_HARDWARE,
        metavar="GPU",
        help="The GPU's name, or a YAML file that describes it. Default: %(default)s.",
    )
    add("--tp", type=count, default=1, metavar="N", help="The tensor parallel size.")
    add(
        "--kv-gib",
        type=number,
        metavar="X",
        help="The GiB of KV cache on one GPU. Default: enough for a million tokens.",
    )
    add("--json", action="store_true", help="Print the layout as JSON, for `estimate --layout`.")


def _layout(args: argparse.Namespace) -> None:
    """Show the KV groups, block sizes and capacity that a release makes of a model and its flags."""
    path = user_path(args.profile)
    is_config = path.suffix.lower() == ".json" or (not is_profile(args.profile) and path.is_dir())
    profile = describe_config(path) if is_config else load_profile(args.profile)
    memory = [Flag(MEMORY_FLAG, (str(gib_to_bytes(args.kv_gib)),))] if args.kv_gib else []
    # The flags are read like a case's flags, so that a pasted command line means the same here.
    flags = resolve_draft_model(
        parse_flags(args.vllm_arg, user_path), lambda name: resolve_local_folder(Path(), name)
    )
    requested = build_deployment(profile, {}, None, merge_flags(flags, memory))
    # A KV connector and further data-parallel ranks do not change one engine's GPU cache.
    deployment = replace(
        apply_case_features(requested, {}),
        connector=None,
        dp=1,
        tp=args.tp,
        hardware=hardware_option(args.hardware),
    )
    with standalone_server(choose_engine_to_start(args.vllm, args.vllm_python), deployment, None) as server:
        layout_file = LayoutFile(
            SCHEMA, server.version, profile.name, [*server.flags], [*server.notes], server.layout
        )
    if reason := why_not_modelled(layout_file.layout, layout_file.vllm):
        warn(f"there is no estimate of hits for this layout, because {reason}")
    if args.json:
        print(json_text(msgspec.to_builtins(layout_file)), end="")
    else:
        print(*terminal_lines(layout_report(layout_file)), sep="\n")
