"""Selection of the vLLM servers among the programs that a file starts, and counting of their replicas."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvconform.deployments.files.commands import SERVE
from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.unknowns import COMPUTED, first_unknown, require_known, unknown
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, flag_text, last_flag
from kvconform.flags.variables import as_variables

_NAMES_SHOWN = 12
_RANKS = "--data-parallel-size"
_LOCAL_RANKS = "--data-parallel-size-local"
_ONE_RANK_EACH = ("--data-parallel-rank", "--data-parallel-external-lb")
_SOME_RANKS_EACH = ("--data-parallel-hybrid-lb", "--data-parallel-start-rank")
_ONE_PORT_FOR_EACH_RANK = "--data-parallel-multi-port-external-lb"
_EXTERNAL_DATA_PARALLELISM = "external data parallelism, whose ranks step together"


def select_servers(
    programs: list[DeclaredProcess], service: str | None
) -> tuple[list[DeclaredProcess], list[DeclaredProcess]]:
    """Return the vLLM servers to read, and all the programs that run together with them.

    `service` selects the servers by name. Servers that do not run are returned only if none of them does.
    """
    programs = _name_servers(programs)
    if not (servers := list(filter(_is_a_server, programs))):
        raise InputError(_no_server_message(programs))
    if service is not None:
        names = server_names(servers)
        servers = [process for process in servers if process.name == service]
        if not servers:
            raise InputError(
                f"--service {service}: the file has no such vLLM server. Choose from: {', '.join(names)}."
            )
    running = [process for process in servers if process.replicas != "0" and not process.is_dormant]
    if not running:
        return servers, programs
    namespaces = {"", *(process.namespace for process in running)}
    return running, [
        process for process in programs if not process.is_dormant and process.namespace in namespaces
    ]


def server_names(servers: Sequence[DeclaredProcess]) -> list[str]:
    """Return the first few distinct names of these servers, for a message."""
    return list(dict.fromkeys(process.name for process in servers))[:_NAMES_SHOWN]


def _is_a_server(process: DeclaredProcess) -> bool:
    """Return whether a process is a vLLM server, and not an extra node of one or a call for help text.

    An extra node is headless, or has a node rank above 0.
    """
    is_extra_node = re.search(r"(^| )--node[-_]rank[ =][1-9]", " ".join(process.words))
    return process.words[:2] == SERVE and not (
        {"--headless", "--help", "-h"} & set(process.words) or is_extra_node
    )


def _name_servers(programs: list[DeclaredProcess]) -> list[DeclaredProcess]:
    """Return the programs with each vLLM server under the name by which --service selects it.

    A script's servers are numbered. Servers that share a name get their namespace as a prefix.
    """
    numbers: dict[object, int] = {}
    namespaces = defaultdict(set)
    for process in filter(_is_a_server, programs):
        namespaces[process.name].add(process.namespace)

    def name_of(process: DeclaredProcess) -> str:
        if not process.name:
            return str(numbers.setdefault((process.words, as_variables(process.env)), len(numbers) + 1))
        return (
            f"{process.namespace}/{process.name}"
            if process.namespace and len(namespaces[process.name]) > 1
            else process.name
        )

    return [
        replace(process, name=name_of(process)) if _is_a_server(process) else process for process in programs
    ]


def missing_scripts(programs: Sequence[DeclaredProcess]) -> list[str]:
    """Return a name for each script that is run but cannot be read, to follow "the script" in a message."""
    names = (Path(process.words[1]).name for process in programs if process.words[:1] == ("script",))
    return list(dict.fromkeys("that a variable names" if first_unknown(name) else name for name in names))


def _no_server_message(programs: list[DeclaredProcess]) -> str:
    if scripts := missing_scripts(programs):
        return (
            f"the file starts no vLLM server itself, and the script {scripts[0]} is not there. "
            "Put a copy of the script beside the file."
        )
    return (
        "the file starts no vLLM server that kvconform can find. kvconform looks for `vllm serve`, for "
        "`python -m vllm.entrypoints.openai.api_server`, and for a vLLM image that is given flags."
    )


def count_replicas(processes: Sequence[DeclaredProcess]) -> int:
    """Return how many copies of these processes run at once. Raises InputError if the file does not say."""
    by_origin = defaultdict(list)
    for process in processes:
        by_origin[process.origin].append(process)
    return sum(map(_count_in_one_script, by_origin.values()))


def _count_in_one_script(processes: list[DeclaredProcess]) -> int:
    """Return how many copies run at once of processes that the same container or script starts."""
    counts = [_parse_count(process.replicas) for process in processes]
    background = [process for process in processes if process.is_in_background]
    condition_lines = [process.condition for process in processes if process.condition]
    if background and len(processes) > 1 and condition_lines:
        raise _unknown_count_error(f"depends on line {condition_lines[0]} of the script")
    # A server in the foreground ends before the next one starts, so all such servers count as one.
    foreground_count = 1 if len(background) < len(processes) else 0
    return counts[0] * (len(background) + foreground_count)


def _unknown_count_error(cause: str) -> InputError:
    return InputError(f"the number of replicas {cause}. Give it with --replicas N, or as load.replicas.")


def _parse_count(count: str) -> int:
    if first_unknown(count) == COMPUTED:
        line = re.search(r"\d+", count)
        cause = f"depends on line {line[0]} of the script" if line else "is not in the file"
        raise _unknown_count_error(cause)
    if not re.fullmatch(r"\d{1,9}", require_known(count, "the number of replicas")):
        raise InputError("the number of replicas is not a whole number. Correct it, or give --replicas N.")
    return int(count)


def reduce_to_one_replica(
    server: DeclaredProcess, flags: tuple[Flag, ...]
) -> tuple[DeclaredProcess, tuple[Flag, ...]]:
    """Return a server and its flags with only the data-parallel ranks that are behind its own address.

    Under external or hybrid load balancing, each process is then treated as a separate replica.
    """

    def has(*names: str) -> bool:
        return any(flag and flag.is_on for flag in (last_flag(flags, name) for name in names))

    others = tuple(flag for flag in flags if flag.setting != _RANKS)
    if re.fullmatch(r"\d{1,4}", size := flag_text(flags, _RANKS, "")):
        external_server = replace(server, external_ranks=int(size))
    else:
        external_server = replace(server, uncovered=(*server.uncovered, _EXTERNAL_DATA_PARALLELISM))
    if has(_ONE_PORT_FOR_EACH_RANK):
        return replace(external_server, replicas=unknown(COMPUTED)), others
    if has(*_ONE_RANK_EACH):
        return external_server, others
    if has(*_SOME_RANKS_EACH) and has(_LOCAL_RANKS):
        return external_server, (*others, Flag(_RANKS, (flag_text(flags, _LOCAL_RANKS, "1"),)))
    if first_unknown(flag_text(flags, "--node-rank", "")):  # Some copies are extra nodes, and not replicas.
        return replace(server, replicas=unknown(COMPUTED)), flags
    return server, flags
