"""The `engines` and `serve` commands, which manage engine environments and run a weightless server."""

import argparse
import time
from contextlib import suppress

from kvconform.cli import arguments
from kvconform.cli.arguments import Commands, command, count
from kvconform.connectors.base import ConnectorConfig
from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.deployment import Deployment
from kvconform.engines.choice import choose_engine_to_start
from kvconform.engines.vllm.launch import standalone_server
from kvconform.installation.environments import installed_sizes, remove
from kvconform.models.profiles import load_profile


def add_commands(commands: Commands) -> None:
    engines = arguments.command_group(
        commands, "engines", "List, install or remove cached engine environments."
    )
    actions = engines.add_subparsers(required=True, metavar="ACTION")
    command(actions, "list", _list)
    command(actions, "remove", _remove).add_argument(
        "names", nargs="+", metavar="NAME", help="The names that `kvconform engines list` prints."
    )
    install = command(actions, "install", _install)
    install.add_argument("--vllm", required=True, metavar="VERSION", help="The vLLM release.")
    install.add_argument("--lmcache", metavar="VERSION", help="The LMCache release to install with it.")

    parser = command(commands, "serve", _serve)
    arguments.add_weightless_engine(parser)
    parser.add_argument("--lmcache", metavar="VERSION", help="Run this LMCache release behind vLLM.")
    parser.add_argument(
        "--model", default="qwen30", help="The profile of the model to serve. Default: %(default)s."
    )
    parser.add_argument("--port", type=count, metavar="N", help="The port on loopback. Default: a free one.")
    for name in ("--block-size", "--num-blocks", "--max-model-len"):
        parser.add_argument(
            name, type=count, metavar="N", help="The same as the case key of this name under `engine`."
        )
    parser.add_argument("--no-prefix-caching", action="store_true", help="Turn vLLM's prefix caching off.")
    arguments.add_tokenizer_folder(parser)


def _list(args: argparse.Namespace) -> None:
    """Show each environment and its size. Environments share files, so the sizes overlap."""
    print(
        "\n".join(f"{name}  {size / 1e9:.1f} GB" for name, size in installed_sizes().items())
        or "None installed."
    )


def _install(args: argparse.Namespace) -> None:
    """Install an environment ahead of a run, and print its Python."""
    print(choose_engine_to_start(args.vllm, None, args.lmcache).interpreter())


def _remove(args: argparse.Namespace) -> None:
    """Remove environments by name."""
    for name in args.names:
        remove(name)
        print(f"Removed {name}.")


def _serve(args: argparse.Namespace) -> None:
    """Run a weightless server on loopback until Ctrl-C, for other tools or for --vllm-url."""
    profile = load_profile(args.model)
    tokenizer = arguments.tokenizer_for(args, profile)
    choice = choose_engine_to_start(args.vllm, args.vllm_python, args.lmcache)
    sizes = args.block_size, args.num_blocks, args.max_model_len
    connector = ConnectorConfig(LmcacheServer) if args.lmcache else None
    deployment = Deployment(profile, *sizes, not args.no_prefix_caching, connector=connector)
    with suppress(KeyboardInterrupt), standalone_server(choice, deployment, tokenizer, args.port) as server:
        options = f"--vllm-url {server.client.url} --vllm-log {server.log}"
        if server.connector and server.connector.client:
            options += f" --lmcache {choice.lmcache} --lmcache-url {server.connector.client.url}"
        print(f"{server.name} is serving the model {server.model}: {options}", flush=True)
        while True:
            time.sleep(2)
            # Once the server has died, this raises an error with the end of its log.
            server.client.call("/version")
