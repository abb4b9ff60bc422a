"""engines and serve. They import late, so that the other commands do not pay for an HTTP stack."""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kvconform.cases.case import EngineSettings, LmcacheSettings
from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count
from kvconform.models.profiles import load_profile
from kvconform.models.tokenizer import profile_tokenizer

_TIMEOUT_S = 600


def add_commands(commands: Commands) -> None:
    engines = commands.add_parser("engines", help="List, install or remove cached engine environments.")
    actions = engines.add_subparsers(required=True, metavar="ACTION")
    command(actions, "list", _list)
    command(actions, "remove", _remove).add_argument("names", nargs="+", metavar="NAME")
    install = command(actions, "install", _install)
    install.add_argument("--vllm", required=True, metavar="VERSION")
    install.add_argument("--lmcache", metavar="VERSION")

    parser = command(commands, "serve", _serve)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--vllm", metavar="VERSION")
    which.add_argument("--vllm-python", metavar="PATH")
    parser.add_argument("--lmcache", metavar="VERSION")
    parser.add_argument("--model", default="qwen30", help="a profile; default: %(default)s")
    parser.add_argument("--port", type=count, metavar="N", help="default: a free one")
    for name in ("--block-size", "--num-blocks", "--max-model-len"):
        parser.add_argument(name, type=count, metavar="N")
    parser.add_argument("--no-prefix-caching", action="store_true")
    arguments.add_tokenizer_folder(parser)


def _list(args: argparse.Namespace) -> None:
    """Show each environment and its size. Environments share files, so the sizes overlap."""
    from kvconform.engines.environments import installed

    print(
        "\n".join(f"{name}  {size / 1e9:.1f} GB" for name, size in installed().items()) or "None installed."
    )


def _install(args: argparse.Namespace) -> None:
    """Install an environment ahead of a run, and print its Python."""
    from kvconform.engines.environments import install

    print(install(args.vllm, args.lmcache))


def _remove(args: argparse.Namespace) -> None:
    """Remove environments by name."""
    from kvconform.engines.environments import remove

    for name in args.names:
        remove(name)
        print(f"Removed {name}.")


def _serve(args: argparse.Namespace) -> None:
    """Run a weightless server on loopback until Ctrl-C, for other tools or for --vllm-url."""
    from kvconform.engines.launch import Servers
    from kvconform.engines.setup import Runtime, ServerSpec, refuse_misrepresented
    from kvconform.engines.target import resolve_target

    profile = load_profile(args.model)
    refuse_misrepresented(profile)
    tokenizer = profile_tokenizer(
        profile, arguments.tokenizer_folder(args, profile.name), args.trust_remote_code
    )
    target = resolve_target(args.vllm, args.vllm_python, None, args.lmcache, None, _TIMEOUT_S)
    assert target
    settings = EngineSettings(
        args.block_size, args.num_blocks, args.max_model_len, not args.no_prefix_caching
    )
    spec = ServerSpec(profile, settings, LmcacheSettings() if args.lmcache else None)
    with tempfile.TemporaryDirectory(prefix="kvconform-") as workspace:
        runtime = Runtime(target.interpreter(), target.vllm, target.lmcache, Path(workspace), _TIMEOUT_S)
        with Servers(runtime, spec, tokenizer, args.port) as ready, suppress(KeyboardInterrupt):
            engine = ready()
            flags = f"--vllm-url {engine.client.url} --vllm-log {engine.log}"
            if engine.lmcache and engine.lmcache.client:
                flags += f" --lmcache {engine.lmcache.version} --lmcache-url {engine.lmcache.client.url}"
            print(f"{engine.name} is serving the model {engine.model}: {flags}", flush=True)
            while True:
                time.sleep(2)
                engine.client.call("/version")  # raises, with the end of the log, once the server is gone
