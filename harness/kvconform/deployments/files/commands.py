"""Resolution of a command line to the programs that it runs, through wrappers, shells and `docker run`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kvconform.deployments.files.env_files import docker_env_file, missing_env_file_message
from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.shell import find_commands
from kvconform.deployments.files.unknowns import (
    COMPUTED,
    ExternalVariables,
    first_unknown,
    is_wide,
    require_known,
    unknown,
)
from kvconform.flags import vocabulary

SERVE = ("vllm", "serve")
SCRIPT_OPTION = re.compile(r"-[a-z]*c[a-z]*")
"""Matches a shell option such as -c or -ec, after which the next argument is a script."""
_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
_DYNAMO_WORKER = "dynamo.vllm"
_SHELLS = ("bash", "sh", "dash", "zsh", "ash")
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_WRAPPERS = """
apptainer command conda dumb-init env exec ionice micromamba mpirun nice nohup nsys numactl pixi poetry setsid
singularity srun stdbuf sudo taskset time timeout tini unbuffer uv uvx
"""
# These launchers run a command elsewhere, later, or any number of times.
_LAUNCHERS = "xargs parallel ssh pdsh tmux screen sbatch su runuser systemd-run watch pm2 kubectl"
_TASK_COUNT = re.compile(r"(-n|-np|-N|--ntasks[\w-]*|--nodes)=?(.*)")
_PROGRAM = re.compile(
    rf"vllm|lmcache|[\w-]+[-_]router|python[\d.]*|{'|'.join((*_SHELLS, *_CONTAINER_TOOLS))}|.*\.sh"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_RUN_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|no-healthcheck|quiet|replace"
    r"|oom-kill-disable|sig-proxy|use-api-socket)"
)
_DETACHED = re.compile(r"(^| )(--detach(=true)?|-[it]*d[it]*)( |$)")
_GENERIC_SERVER_FLAGS = ("--model", "--host", "--port", "--api-key", "--config")
_STARTS_A_SERVER = r"vllm\s+serve|vllm\.entrypoints|vllm-openai"
_ASSUMED_ENTRYPOINT = (
    "The image's entrypoint is assumed to be `vllm serve`, with no further flags. "
    "To read all the flags that the server got, give --startup-log FILE without --config."
)


def _program_name(word: str) -> str:
    return PurePosixPath(word).name


def resolve_programs(process: DeclaredProcess, external: ExternalVariables) -> Iterator[DeclaredProcess]:
    """Yield the programs that a process ends up running, through any wrappers, shells and containers.

    The command line of a vLLM server is rewritten to begin with `vllm serve`, however the server is started.
    """
    external.budget.spend()
    inner: list[DeclaredProcess]
    match [*map(_program_name, process.words[:1]), *process.words[1:]]:
        case _ if process.uses_entrypoint:
            inner = [_apply_entrypoint(process)]
        case ["vllm" | "lmcache" as name, *rest]:
            yield replace(process, words=(name, *rest))
            return
        case [name, *rest] if name.startswith("python") or (first_unknown(name) and "-m" in rest[:2]):
            yield _python_program(process, rest)
            return
        case [name, *rest] if name in _SHELLS or name.endswith(".sh"):
            inner = _shell_commands(process, rest if name in _SHELLS else list(process.words), external)
        case [name, "run", *rest] | [name, "container", "run", *rest] if name in _CONTAINER_TOOLS:
            inner = _container_command(process, rest, external)
        case [name, *rest] if name in (*_WRAPPERS.split(), *_CONTAINER_TOOLS) or first_unknown(name):
            inner = _unwrap(process, name, rest)
        case [name, *rest] if name in _LAUNCHERS.split() and re.search(_STARTS_A_SERVER, " ".join(rest)):
            refusal_reason = f"the file starts vLLM through `{name}`, which kvconform does not follow."
            yield replace(process, words=SERVE, refusal_reason=refusal_reason)
            return
        case _:
            yield process
            return
    for child in inner:
        yield from resolve_programs(child, external)


def _apply_entrypoint(process: DeclaredProcess) -> DeclaredProcess:
    """Return the process with its image's entrypoint in its command line, noting if that is a guess."""
    words = _command_with_entrypoint(process)
    is_guessed = words != process.words and "vllm-openai" not in (process.image or "")
    assumed = (*process.assumed, _ASSUMED_ENTRYPOINT) if is_guessed else process.assumed
    return replace(process, words=words, uses_entrypoint=False, assumed=assumed)


def _command_with_entrypoint(process: DeclaredProcess) -> tuple[str, ...]:
    """Return a container's arguments, preceded by `vllm serve` if that seems to be the image's entrypoint.

    vLLM's official images start `vllm serve`. A custom image is recognised by its name, or by flags that only
    vLLM has.
    """
    words = process.words
    first = _program_name(words[0]) if words else ""
    if not words or _PROGRAM.fullmatch(first) or first in _WRAPPERS.split():
        return words
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    has_vllm_flags = set(flags) - set(_GENERIC_SERVER_FLAGS) and all(map(vocabulary.is_known, flags))
    names = f"{process.image} {process.name}".lower()
    if has_vllm_flags or ("vllm" in names and "router" not in names and any(map(vocabulary.is_known, flags))):
        return (*SERVE, *words[1:]) if first == "serve" else (*SERVE, *words)
    return (*SERVE, *words) if "vllm-openai" in names else words


def _python_program(process: DeclaredProcess, words: list[str]) -> DeclaredProcess:
    """Return a Python command under the name of its module, or as `vllm serve` if it starts a vLLM server."""
    module, *rest = words[words.index("-m") + 1 :] if "-m" in words[:-1] else ["python", *words]
    if module == _DYNAMO_WORKER:
        return _dynamo_worker_as_server(process, rest)
    if module in _SERVER_MODULES:
        return replace(process, words=(*SERVE, *rest))
    return replace(process, words=("vllm" if module == "vllm.entrypoints.cli.main" else module, *rest))


def _dynamo_worker_as_server(process: DeclaredProcess, words: list[str]) -> DeclaredProcess:
    """Return the vLLM server that a Dynamo worker runs, with Dynamo's own flags named as not covered."""
    kept = []
    foreign = []
    is_foreign = False
    for word in words:
        if word.startswith("--"):
            name = require_known(word.partition("=")[0], "the name of a flag")
            is_foreign = not vocabulary.is_known(name)
            if is_foreign:
                foreign.append(f"Dynamo's {name}")
        if not is_foreign:
            kept.append(word)
    role = re.search(r"--(?:is-|disaggregation-mode[ =])(prefill|decode)", " ".join(words))
    return replace(
        process,
        words=(*SERVE, *kept),
        uncovered=(*process.uncovered, "Dynamo's frontend", *foreign),
        role=role[1] if role else process.role,
    )


def _unwrap(process: DeclaredProcess, wrapper: str, words: list[str]) -> list[DeclaredProcess]:
    """Return the command that a wrapper such as `env` or `sudo` runs, or nothing if it is of no interest."""
    keeps_variables = wrapper != "sudo" or any(
        re.match(r"-[a-zA-Z]*E|--preserve-env", option) for option in words
    )
    env = dict(process.env) if keeps_variables else {}
    replicas = process.replicas
    for index, word in enumerate(words):
        following = "".join(words[index + 1 : index + 2])
        name = _program_name(word)
        if assigned := _ASSIGNMENT.fullmatch(word):
            env[assigned[1]] = assigned[2]
        elif wrapper == "env" and word in ("-", "-i", "--ignore-environment"):
            env.clear()
        elif wrapper == "env" and (unset := re.fullmatch(r"(?:-u|--unset=?)(.*)", word)):
            env.pop(unset[1] or following, None)
        elif wrapper in ("srun", "mpirun") and (tasks := _TASK_COUNT.fullmatch(word)):
            replicas = replicas if (tasks[2] or following) == "1" else unknown(COMPUTED)
        elif wrapper == "command" and word in ("-v", "-V"):
            break
        # A conda environment or a container may also be named vllm, so `serve` must follow that name.
        elif _PROGRAM.fullmatch(name) and (name != "vllm" or following == "serve"):
            if wrapper == "env":
                # An unknown word before the program could expand to more variable assignments.
                for earlier in filter(is_wide, words[:index]):
                    require_known(earlier, "a word after `env`")
            is_detached = wrapper in _CONTAINER_TOOLS and bool(_DETACHED.search(" ".join(words[:index])))
            return [
                replace(
                    process,
                    words=tuple(words[index:]),
                    env=env,
                    replicas=replicas,
                    is_in_background=process.is_in_background or is_detached,
                )
            ]
    return []


def _shell_commands(
    shell: DeclaredProcess, words: list[str], external: ExternalVariables
) -> list[DeclaredProcess]:
    """Return the commands of the script that a shell is started with.

    A script that cannot be read is returned as the placeholder command `script NAME`.
    """
    words = [word for word in words if word != "pipefail"]
    option_count = next((index for index, word in enumerate(words) if not word.startswith("-")), len(words))
    if option_count == len(words):
        return []
    script, *arguments = words[option_count:]
    letters = "".join(word[1:] for word in words[:option_count] if not word.startswith("--"))
    if "c" in letters:
        return find_commands(script, shell, external, arguments[1:], letters)
    if (text := shell.visible_files.text_of(script)) is None or first_unknown(text) == COMPUTED:
        return [replace(shell, words=("script", script))]
    return find_commands(text, shell, external, arguments, letters)


def _container_command(
    host: DeclaredProcess, words: list[str], external: ExternalVariables
) -> list[DeclaredProcess]:
    """Return the command that `docker run` starts, given the words after `run`."""
    options: list[tuple[str, str]] = []
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).partition("=")
        takes_the_next = not (equals or _RUN_SWITCHES.fullmatch(name) or re.fullmatch(r"-[evp].+", name))
        options.append((name, words.pop(0) if takes_the_next and words else value))
    if not words:
        return []
    image, *words = words
    if any(word in _COMMON_RUN_OPTIONS or "vllm-openai" in word for word in words) and first_unknown(image):
        require_known(image, "an option of `docker run`")

    def values_of(*names: str) -> list[str]:
        return [value for name, value in options if name in names]

    env_files = [docker_env_file(file, host, external) for file in values_of("--env-file")]
    env = {name: value for found in env_files for name, value in (found or {}).items()}
    for name, equals, value in (entry.partition("=") for entry in values_of("-e", "--env")):
        if equals:
            env[name] = value
        elif (inherited := host.env.get(name) or external.if_set(name)) is not None:
            env[name] = inherited
    refusal_reason = host.refusal_reason
    if not refusal_reason and None in env_files:
        refusal_reason = missing_env_file_message(values_of("--env-file")[env_files.index(None)])
    entrypoint = values_of("--entrypoint")[-1:]
    visible_files = replace(
        host.visible_files, mounts=parse_mounts(values_of("-v", "--volume"), host.visible_files.folder)
    )
    return [
        replace(
            host,
            words=(*filter(None, entrypoint), *words),
            env=env,
            visible_files=visible_files,
            image=image,
            uses_entrypoint=not entrypoint,
            is_in_background=host.is_in_background or any(_DETACHED.search(name) for name, _ in options),
            refusal_reason=refusal_reason,
        )
    ]


_COMMON_RUN_OPTIONS = ("--gpus", "--ipc", "--ipc=host", "-p", "-v", "-e", "--rm", "--name")


def parse_mounts(volumes: list[str], folder: Path) -> dict[str, Path]:
    """Return the host path for each container path, from volumes that are written as SOURCE:TARGET.

    A source under an unknown folder such as $PWD is assumed to be beside the deployment file.
    """
    pairs = (volume.split(":")[:2] for volume in volumes if ":" in volume)
    return {
        target: folder / (host.partition("/")[2] if first_unknown(host) else host) for host, target in pairs
    }
