"""From a command line to the programs that it comes to, past wrappers, shells and `docker run`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kvconform.deployments.files.env_files import docker_env_file, not_there
from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.shell import commands_in
from kvconform.deployments.files.unknowns import (
    COMPUTED,
    ExternalVariables,
    is_wide,
    require_known,
    unknown,
    unknown_in,
)
from kvconform.flags import vocabulary

SERVE = ("vllm", "serve")
SCRIPT_OPTION = re.compile(r"-[a-z]*c[a-z]*")
"""After it, a shell takes its script as a word."""
_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
_DYNAMO_WORKER = "dynamo.vllm"
_SHELLS = ("bash", "sh", "dash", "zsh", "ash")
_ENGINES = ("docker", "podman", "nerdctl")
_WRAPPERS = """
apptainer command conda dumb-init env exec ionice micromamba mpirun nice nohup nsys numactl pixi poetry setsid
singularity srun stdbuf sudo taskset time timeout tini unbuffer uv uvx
"""
# These run a command elsewhere, later, or any number of times.
_LAUNCHERS = "xargs parallel ssh pdsh tmux screen sbatch su runuser systemd-run watch pm2 kubectl"
_TASK_COUNT = re.compile(r"(-n|-np|-N|--ntasks[\w-]*|--nodes)=?(.*)")
_PROGRAM = re.compile(rf"vllm|lmcache|[\w-]+[-_]router|python[\d.]*|{'|'.join((*_SHELLS, *_ENGINES))}|.*\.sh")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SWITCHES_OF_RUN = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|no-healthcheck|quiet|replace"
    r"|oom-kill-disable|sig-proxy|use-api-socket)"
)
_DETACHED = re.compile(r"(^| )(--detach(=true)?|-[it]*d[it]*)( |$)")
_OF_ANY_SERVER = ("--model", "--host", "--port", "--api-key", "--config")
_STARTS_A_SERVER = r"vllm\s+serve|vllm\.entrypoints|vllm-openai"
_OWN_IMAGE = (
    "The image's entrypoint is `vllm serve`, and adds no flags of its own. "
    "--startup-log FILE without --config reads them all."
)


def _program(word: str) -> str:
    return PurePosixPath(word).name


def programs_of(process: DeclaredProcess, outside: ExternalVariables) -> Iterator[DeclaredProcess]:
    """A vLLM server's words then begin with `vllm serve`, however it is started."""
    outside.budget.spend()
    inner: list[DeclaredProcess]
    match [*map(_program, process.words[:1]), *process.words[1:]]:
        case _ if process.uses_entrypoint:
            inner = [_with_its_entrypoint(process)]
        case ["vllm" | "lmcache" as name, *rest]:
            yield replace(process, words=(name, *rest))
            return
        case [name, *rest] if name.startswith("python") or (unknown_in(name) and "-m" in rest[:2]):
            yield _python_program(process, rest)
            return
        case [name, *rest] if name in _SHELLS or name.endswith(".sh"):
            inner = _in_a_shell(process, rest if name in _SHELLS else list(process.words), outside)
        case [name, "run", *rest] | [name, "container", "run", *rest] if name in _ENGINES:
            inner = _in_a_container(process, rest, outside)
        case [name, *rest] if name in (*_WRAPPERS.split(), *_ENGINES) or unknown_in(name):
            inner = _unwrapped(process, name, rest)
        case [name, *rest] if name in _LAUNCHERS.split() and re.search(_STARTS_A_SERVER, " ".join(rest)):
            doubt = f"it starts vLLM through `{name}`, which kvconform does not follow."
            yield replace(process, words=SERVE, doubt=doubt)
            return
        case _:
            yield process
            return
    for one in inner:
        yield from programs_of(one, outside)


def _with_its_entrypoint(process: DeclaredProcess) -> DeclaredProcess:
    words = _after_entrypoint(process)
    is_guessed = words != process.words and "vllm-openai" not in (process.image or "")
    return replace(
        process, words=words, uses_entrypoint=False, assumed=process.assumed + (_OWN_IMAGE,) * is_guessed
    )


def _after_entrypoint(process: DeclaredProcess) -> tuple[str, ...]:
    """vLLM's images start `vllm serve`. A team's own is known by its name, or by flags that only vLLM has."""
    words, first = process.words, _program("".join(process.words[:1]))
    if not words or _PROGRAM.fullmatch(first) or first in _WRAPPERS.split():
        return words
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    has_its_flags = set(flags) - set(_OF_ANY_SERVER) and all(map(vocabulary.is_known, flags))
    names = f"{process.image} {process.name}".lower()
    if has_its_flags or ("vllm" in names and "router" not in names and any(map(vocabulary.is_known, flags))):
        return (*SERVE, *words[first == "serve" :])
    return (*SERVE, *words) if "vllm-openai" in names else words


def _python_program(process: DeclaredProcess, words: list[str]) -> DeclaredProcess:
    module, *rest = words[words.index("-m") + 1 :] if "-m" in words[:-1] else ["python", *words]
    if module == _DYNAMO_WORKER:
        return _without_foreign_flags(process, rest)
    if module in _SERVER_MODULES:
        return replace(process, words=(*SERVE, *rest))
    return replace(process, words=("vllm" if module == "vllm.entrypoints.cli.main" else module, *rest))


def _without_foreign_flags(process: DeclaredProcess, words: list[str]) -> DeclaredProcess:
    """Return the vLLM server of a program that takes vLLM's flags beside its own."""
    kept, foreign, is_foreign = [], [], False
    for word in words:
        if word.startswith("--"):
            is_foreign = not vocabulary.is_known(name := word.partition("=")[0])
            foreign += [f"Dynamo's {require_known(name, 'the name of a flag')}"] * is_foreign
        kept += [word] * (not is_foreign)
    role = re.search(r"--(?:is-|disaggregation-mode[ =])(prefill|decode)", " ".join(words))
    return replace(
        process,
        words=(*SERVE, *kept),
        uncovered=(*process.uncovered, "Dynamo's frontend", *foreign),
        role=role[1] if role else process.role,
    )


def _unwrapped(process: DeclaredProcess, wrapper: str, words: list[str]) -> list[DeclaredProcess]:
    keeps_variables = wrapper != "sudo" or any(re.match(r"-[a-zA-Z]*E|--preserve-env", one) for one in words)
    env, replicas = dict(process.env) if keeps_variables else {}, process.replicas
    for place, word in enumerate(words):
        following = "".join(words[place + 1 : place + 2])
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
        # An environment or a container may be named vllm too.
        elif _PROGRAM.fullmatch(name := _program(word)) and (name != "vllm" or following == "serve"):
            # What stands before it may be more variables.
            for earlier in filter(is_wide, words[:place] if wrapper == "env" else ()):
                require_known(earlier, "a word after `env`")
            is_detached = wrapper in _ENGINES and bool(_DETACHED.search(" ".join(words[:place])))
            return [
                replace(
                    process,
                    words=tuple(words[place:]),
                    env=env,
                    replicas=replicas,
                    is_in_background=process.is_in_background or is_detached,
                )
            ]
    return []


def _in_a_shell(
    shell: DeclaredProcess, words: list[str], outside: ExternalVariables
) -> list[DeclaredProcess]:
    words = [word for word in words if word != "pipefail"]
    options = next((place for place, word in enumerate(words) if not word.startswith("-")), len(words))
    if options == len(words):
        return []
    script, *arguments = words[options:]
    letters = "".join(word[1:] for word in words[:options] if not word.startswith("--"))
    if "c" in letters:
        return commands_in(script, shell, outside, arguments[1:], letters)
    if (text := shell.disk.text_of(script)) is None or unknown_in(text) == COMPUTED:
        return [replace(shell, words=("script", script))]
    return commands_in(text, shell, outside, arguments, letters)


def _in_a_container(
    host: DeclaredProcess, words: list[str], outside: ExternalVariables
) -> list[DeclaredProcess]:
    options: list[tuple[str, str]] = []
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).partition("=")
        takes_the_next = not (equals or _SWITCHES_OF_RUN.fullmatch(name) or re.fullmatch(r"-[evp].+", name))
        options.append((name, words.pop(0) if takes_the_next and words else value))
    if not words:
        return []
    image, *words = words
    if any(word in _ENGINE_OPTIONS or "vllm-openai" in word for word in words) and unknown_in(image):
        require_known(image, "an option of `docker run`")

    def given(*names: str) -> list[str]:
        return [value for name, value in options if name in names]

    files = [docker_env_file(file, host, outside) for file in given("--env-file")]
    env = {name: value for found in files for name, value in (found or {}).items()}
    for name, equals, value in (one.partition("=") for one in given("-e", "--env")):
        if (found := value if equals else host.env.get(name) or outside.if_set(name)) is not None:
            env[name] = found
    entrypoint = given("--entrypoint")[-1:]
    disk = replace(host.disk, mounts=mounts_in(given("-v", "--volume"), host.disk.folder))
    return [
        replace(
            host,
            words=(*filter(None, entrypoint), *words),
            env=env,
            disk=disk,
            image=image,
            uses_entrypoint=not entrypoint,
            is_in_background=host.is_in_background or any(_DETACHED.search(name) for name, _ in options),
            doubt=host.doubt
            or (not_there(given("--env-file")[files.index(None)]) if None in files else None),
        )
    ]


_ENGINE_OPTIONS = ("--gpus", "--ipc", "--ipc=host", "-p", "-v", "-e", "--rm", "--name")


def mounts_in(volumes: list[str], folder: Path) -> dict[str, Path]:
    """From SOURCE:TARGET. A source under $PWD is taken to be beside the file."""
    pairs = (volume.split(":")[:2] for volume in volumes if ":" in volume)
    return {target: folder / (host.partition("/")[2] if unknown_in(host) else host) for host, target in pairs}
