"""Which of the programs that a file starts are its vLLM servers, and how many replicas they make."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvconform.deployments.files.commands import SERVE
from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.unknowns import COMPUTED, require_known, unknown, unknown_in
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, last_of, text_of
from kvconform.flags.variables import as_variables

_NAMES_SHOWN = 12
_RANKS, _LOCAL_RANKS = "--data-parallel-size", "--data-parallel-size-local"
_ONE_RANK_EACH = ("--data-parallel-rank", "--data-parallel-external-lb")
_SOME_RANKS_EACH = ("--data-parallel-hybrid-lb", "--data-parallel-start-rank")
_ONE_PORT_FOR_EACH_RANK = "--data-parallel-multi-port-external-lb"
_EXTERNAL = "external data parallelism, whose ranks step together"


def chosen(
    programs: list[DeclaredProcess], service: str | None
) -> tuple[list[DeclaredProcess], list[DeclaredProcess]]:
    """Return the vLLM servers that are meant, and all the programs that run with them."""
    programs = _named(programs)
    if not (servers := list(filter(_is_a_server, programs))):
        raise InputError(_why_none(programs))
    if service is not None and not (servers := [one for one in servers if one.name == service]):
        names = names_of(list(filter(_is_a_server, programs)))
        raise InputError(f"--service {service}: it has no such vLLM server, only {', '.join(names)}")
    running = [one for one in servers if one.replicas != "0" and not one.is_dormant]
    if not running:
        return servers, programs
    spaces = {"", *(one.namespace for one in running)}
    return running, [one for one in programs if not one.is_dormant and one.namespace in spaces]


def names_of(servers: Sequence[DeclaredProcess]) -> list[str]:
    return list(dict.fromkeys(one.name for one in servers))[:_NAMES_SHOWN]


def _is_a_server(process: DeclaredProcess) -> bool:
    """One that is headless, or has a node rank above 0, is a further node of another."""
    is_further = re.search(r"(^| )--node[-_]rank[ =][1-9]", " ".join(process.words))
    return process.words[:2] == SERVE and not (
        {"--headless", "--help", "-h"} & set(process.words) or is_further
    )


def _named(programs: list[DeclaredProcess]) -> list[DeclaredProcess]:
    """The servers of a script go by their number, and those that share a name by their namespace too."""
    numbers: dict[object, int] = {}
    namespaces = defaultdict(set)
    for one in filter(_is_a_server, programs):
        namespaces[one.name].add(one.namespace)

    def name_of(one: DeclaredProcess) -> str:
        if not one.name:
            return str(numbers.setdefault((one.words, as_variables(one.env)), len(numbers) + 1))
        return f"{one.namespace}/{one.name}" if one.namespace and len(namespaces[one.name]) > 1 else one.name

    return [replace(one, name=name_of(one)) if _is_a_server(one) else one for one in programs]


def missing_scripts(programs: Sequence[DeclaredProcess]) -> list[str]:
    names = (Path(one.words[1]).name for one in programs if one.words[:1] == ("script",))
    return list(dict.fromkeys("that a variable names" if unknown_in(name) else name for name in names))


def _why_none(programs: list[DeclaredProcess]) -> str:
    for name in missing_scripts(programs):
        return f"it starts no vLLM server itself, and its script {name} is not there. Put a copy beside it."
    return (
        "it starts no vLLM server that kvconform can see. It looks for `vllm serve`, for "
        "`python -m vllm.entrypoints.openai.api_server`, and for a vLLM image that is given flags."
    )


def count_of(processes: Sequence[DeclaredProcess]) -> int:
    """Return how many of these run at once. Raises UnknownValue if the file does not tell."""
    by_origin = defaultdict(list)
    for one in processes:
        by_origin[one.origin].append(one)
    return sum(map(_count_in_one_script, by_origin.values()))


def _count_in_one_script(processes: list[DeclaredProcess]) -> int:
    counts = [_whole_number(one.replicas) for one in processes]
    background = [one for one in processes if one.is_in_background]
    if (
        background
        and processes[1:]
        and (line := next(filter(None, (one.condition for one in processes)), None))
    ):
        _whole_number(unknown(COMPUTED, line))
    # A server in the foreground ends before the next one starts.
    return counts[0] * (len(background) + (len(background) < len(processes)))


def _whole_number(count: str) -> int:
    if unknown_in(count) == COMPUTED:
        line = re.search(r"\d+", count)
        cause = f"depends on line {line[0]} of the script" if line else "is not in the file"
        raise InputError(f"the number of replicas {cause}. Give it with --replicas N, or as load.replicas.")
    if not re.fullmatch(r"\d{1,9}", require_known(count, "the number of replicas")):
        raise InputError("the number of replicas is not a whole number")
    return int(count)


def as_one_replica(
    server: DeclaredProcess, flags: tuple[Flag, ...]
) -> tuple[DeclaredProcess, tuple[Flag, ...]]:
    """Return a server and its flags with only those data-parallel ranks that share its own address."""

    def has(*names: str) -> bool:
        return any(flag and flag.is_on for flag in (last_of(flags, name) for name in names))

    others = tuple(flag for flag in flags if flag.setting != _RANKS)
    external = replace(server, uncovered=(*server.uncovered, _EXTERNAL))
    if has(_ONE_PORT_FOR_EACH_RANK):
        return replace(external, replicas=unknown(COMPUTED)), others
    if has(*_ONE_RANK_EACH):
        return external, others
    if has(*_SOME_RANKS_EACH) and has(_LOCAL_RANKS):
        return external, (*others, Flag(_RANKS, (text_of(flags, _LOCAL_RANKS, "1"),)))
    if unknown_in(text_of(flags, "--node-rank", "")):  # some of these processes are further nodes
        return replace(server, replicas=unknown(COMPUTED)), flags
    return server, flags
