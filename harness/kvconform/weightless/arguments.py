"""The release's own parser of `vllm serve`."""

from typing import Any

from . import releases
from .hooks import hook


def serve_parser() -> tuple[Any, Any]:
    """That of the whole command, and that of its flags."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    parser = releases.argument_parser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def confirm_abbreviations(abbreviations: list[str]) -> None:
    """kvconform has read each as short for one flag of the releases that it knows."""
    with hook("shortened flags mean what they did", changes_hits=True):
        actions = serve_parser()[1]._option_string_actions
        for start in abbreviations:
            if start in actions or len({actions[name] for name in actions if name.startswith(start)}) > 1:
                raise LookupError(f"this release has another flag that begins with {start}")
