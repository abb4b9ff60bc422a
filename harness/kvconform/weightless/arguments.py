"""Parses and checks `vllm serve` arguments with the installed release's parser."""

from typing import Any

from . import releases
from .hooks import hook


def serve_parser() -> tuple[Any, Any]:
    """Return the parser of the whole `vllm` command, and its subparser for `serve`."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    parser = releases.argument_parser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def engine_config(argv: list[str], **settings: Any) -> Any:
    """Return the config that the release builds from the `vllm serve` command in `argv`.

    `settings` override the parsed arguments. Any that the release does not have are ignored.
    """
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = serve_parser()[0].parse_args(argv)
    arguments.model = arguments.model_tag
    vars(arguments).update(settings)
    # The usage context decides some defaults, such as the prefill chunk size.
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def confirm_abbreviations(abbreviations: tuple[str, ...]) -> None:
    """Record whether each abbreviated flag is still unambiguous in this release.

    kvconform has read each abbreviation as short for one flag of the releases that it knows.
    """
    with hook("shortened flags mean what they did", changes_hits=True):
        actions = serve_parser()[1]._option_string_actions
        for prefix in abbreviations:
            if prefix in actions or len({actions[name] for name in actions if name.startswith(prefix)}) > 1:
                raise LookupError(
                    f"this release has another flag that begins with {prefix}. Write the flag out in full"
                )


def free_text_arguments(arguments: list[str]) -> list[str]:
    """Return the --flag=value arguments whose value could name a module, because the flag has no choices.

    A flag that this release lacks is not returned, so that the release itself can reject it.
    """
    actions = serve_parser()[1]._option_string_actions
    unsafe = []
    for argument in arguments:
        name = argument.partition("=")[0].replace("_", "-")
        if name in actions:
            matching = [actions[name]]
        else:
            matching = [actions[flag] for flag in actions if flag.startswith(name)]
        with hook(f"{name} is passed on", changes_hits=True):
            if not all(action.choices for action in matching):
                unsafe.append(argument)
                raise ValueError(
                    "its value could name code or a file. If you trust it, give it with --vllm-arg"
                )
    return unsafe
