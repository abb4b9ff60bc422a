"""The release's own parser of `vllm serve`."""

from typing import Any

from . import releases
from .hooks import hook


def serve_parser() -> tuple[Any, Any]:
    """That of the whole command, and that of its flags."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    parser = releases.argument_parser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def engine_config(words: list[str], **settings: Any) -> Any:
    """Return the config that the release makes of `vllm serve`. It gets those of `settings` that it has."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = serve_parser()[0].parse_args(words)
    arguments.model = arguments.model_tag
    vars(arguments).update(settings)
    # The context decides defaults, such as the prefill chunk.
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def confirm_abbreviations(abbreviations: tuple[str, ...]) -> None:
    """kvconform has read each as short for one flag of the releases that it knows."""
    with hook("shortened flags mean what they did", changes_hits=True):
        actions = serve_parser()[1]._option_string_actions
        for start in abbreviations:
            if start in actions or len({actions[name] for name in actions if name.startswith(start)}) > 1:
                raise LookupError(f"this release has another flag that begins with {start}")


def taken_as_free_text(words: list[str]) -> list[str]:
    """Return those --flag=word arguments whose word could name a module, because the flag has no choices.

    A flag that this release lacks is not among them, so that the release can refuse it.
    """
    actions, unsafe = serve_parser()[1]._option_string_actions, []
    for word in words:
        name = word.partition("=")[0].replace("_", "-")
        fitting = (
            [actions[name]] if name in actions else [actions[one] for one in actions if one.startswith(name)]
        )
        with hook(f"{name} is passed on", changes_hits=True):
            if not all(action.choices for action in fitting):
                unsafe.append(word)
                raise ValueError(
                    "its value could name code or a file. If you trust it, give it with --vllm-arg"
                )
    return unsafe
