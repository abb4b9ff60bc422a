"""The `kvconform` command. Results go to standard output, and all else to standard error."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from importlib.metadata import version
from types import ModuleType

from kvconform.cli.help import overview
from kvconform.errors import CheckFailure, EngineError, InputError, InputWarning
from kvconform.options import TEST_COMMAND
from kvconform.support.scratch import remove_abandoned_folders

_INTERRUPTED = 130
# The commands of each module. Only the module of the chosen command is imported, so that it starts quickly.
_COMMANDS = {
    "start": ("init", "profile"),
    "comparison": ("compare",),
    "folders": ("materialize", "verify"),
    "datasets": ("gen-dataset", "audit"),
    "estimates": ("estimate", "summarize-log"),
    "layouts": ("layout",),
    "traces": ("synthesize", "convert", "analyze"),
    "engines": ("engines", "serve"),
    "regressions": ("regressions",),
}
# These commands also take pytest's options, so each has a standalone parser.
_PYTEST_COMMAND_MODULES = {
    "gate": "gates",
    "bisect": "gates",
    "simulate": "simulate",
    "explain": "explain",
    "test": "runs",
}
_FOOTER = """`kvconform COMMAND --help` has a command's options and an example.
Exit status: 0 for success, 1 if a check failed or an upgrade is blocked,
and 2 for an inconclusive result or bad input."""


def _import_command_module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def parsers(command: str = "") -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the main parser, and each command's parser by name.

    If `command` is given, the other commands may be left out, so that their modules are not imported.
    """
    parser = argparse.ArgumentParser("kvconform", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.usage = "kvconform [-h] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=f"kvconform {version('kvconform')}")
    commands = parser.add_subparsers(
        prog="kvconform", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    needed = [name for name in _COMMANDS if command in _COMMANDS[name]]
    for name in needed or _COMMANDS:
        _import_command_module(name).add_commands(commands)
    by_name = dict(commands.choices)
    if needed:  # The overview of all commands will not be shown.
        return parser, by_name
    for name, module in _PYTEST_COMMAND_MODULES.items():
        commands.add_parser(name)  # The error for an unknown command then lists this command too.
        by_name[name] = _import_command_module(module).parser_for(name)
    parser.description = (
        f"Find out what a vLLM or LMCache upgrade does to prefix-cache hits.\n{overview(by_name)}"
    )
    parser.epilog = _FOOTER
    return parser, by_name


def _print_message(kind: str, message: object) -> None:
    print(f"kvconform: {kind}: {message}", file=sys.stderr)


def _run(arguments: list[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    command = arguments[0] if arguments else ""
    if command == "test":  # main() has handed everything but --help over to pytest.
        _import_command_module("runs").parser_for(command).print_help()
        return 0
    if command in _PYTEST_COMMAND_MODULES:
        return int(_import_command_module(_PYTEST_COMMAND_MODULES[command]).run(command, arguments[1:]))
    args = parsers(command)[0].parse_args(arguments)
    return args.handler(args) or 0


def main(arguments: list[str] | None = None) -> int:
    """Run `kvconform`, and turn each expected error into a one-line message and an exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may not fit the locale.
    # A cancelled CI job sends SIGTERM, and must clean up just as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        remove_abandoned_folders()
        if arguments[:1] == ["test"] and {"-h", "--help"}.isdisjoint(arguments):
            # pytest replaces this process, so that signals reach it directly.
            os.execv(sys.executable, [*TEST_COMMAND, *arguments[1:]])
        with warnings.catch_warnings():
            warnings.simplefilter("default", InputWarning)
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            status = _run(arguments)
        sys.stdout.flush()
        return status
    except InputError as error:
        _print_message("error", error)
        return 2
    except (CheckFailure, EngineError) as error:
        _print_message("failed", error)
        return 1
    except KeyboardInterrupt:
        _print_message("interrupted", "unfinished outputs were discarded")
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:  # For example, a name is too long, or a folder may not be entered.
        _print_message("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
