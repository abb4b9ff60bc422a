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
# Each module's commands. Only the module of the one that is run is imported, so that it starts quickly.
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
# These take pytest's options too, and so each has a parser of its own.
_MODULES_OF_RUNS = {"gate": "gates", "bisect": "gates", "simulate": "simulate", "test": "runs"}
_FOOTER = """`kvconform COMMAND --help` has a command's options and an example.
Exit status: 0 for success, 1 if a check failed or an upgrade is blocked,
and 2 for an inconclusive result or bad input."""


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def parsers(command: str = "") -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the main parser, and each command's by its name. Given a command, it may leave out others."""
    parser = argparse.ArgumentParser("kvconform", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.usage = "kvconform [-h] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=f"kvconform {version('kvconform')}")
    commands = parser.add_subparsers(
        prog="kvconform", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    needed = [name for name in _COMMANDS if command in _COMMANDS[name]]
    for name in needed or _COMMANDS:
        _module(name).add_commands(commands)
    by_name = dict(commands.choices)
    if needed:  # the overview of all commands will not be shown
        return parser, by_name
    for name, module in _MODULES_OF_RUNS.items():
        commands.add_parser(name)  # so that the error for an unknown command lists it
        by_name[name] = _module(module).parser_for(name)
    parser.description = (
        f"Find out what a vLLM or LMCache upgrade does to prefix-cache hits.\n{overview(by_name)}"
    )
    parser.epilog = _FOOTER
    return parser, by_name


def _say(kind: str, message: object) -> None:
    print(f"kvconform: {kind}: {message}", file=sys.stderr)


def _run(arguments: list[str]) -> int:
    command = arguments[0] if arguments else ""
    if command == "test":  # main() has handed anything but --help over to pytest
        _module("runs").parser_for(command).print_help()
        return 0
    if command in _MODULES_OF_RUNS:
        return int(_module(_MODULES_OF_RUNS[command]).run(command, arguments[1:]))
    args = parsers(command)[0].parse_args(arguments)
    return args.handler(args) or 0


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the locale
    # A cancelled CI job sends SIGTERM, and must clean up just as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        remove_abandoned_folders()
        if arguments[:1] == ["test"] and {"-h", "--help"}.isdisjoint(arguments):
            # In place of this process, so that a signal or a kill reaches pytest itself.
            os.execv(sys.executable, [*TEST_COMMAND, *arguments[1:]])
        with warnings.catch_warnings():
            warnings.simplefilter("default", InputWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = _run(arguments)
        sys.stdout.flush()
        return status
    except InputError as error:
        _say("error", error)
        return 2
    except (CheckFailure, EngineError) as error:
        _say("failed", error)
        return 1
    except KeyboardInterrupt:
        _say("interrupted", "unfinished outputs were discarded")
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:  # as for a name that is too long, or a folder that may not be entered
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
