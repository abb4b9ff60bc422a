"""`DescribedDeployment`, which sums up a file's vLLM servers, their router and their LMCache server."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from msgspec import structs

from kvconform.deployments.connectors import filesystem_root
from kvconform.deployments.files.placement import find_hardware
from kvconform.deployments.files.processes import DeclaredProcess, DeclaredRouter
from kvconform.deployments.files.replicas import (
    count_replicas,
    missing_scripts,
    reduce_to_one_replica,
    select_servers,
    server_names,
)
from kvconform.deployments.files.routers import find_router
from kvconform.deployments.files.server import engine_variables, known_flags, written_flags
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings, parse_lmcache_server
from kvconform.errors import InputError
from kvconform.flags.parsing import MODEL_FLAG, Flag, enables_kv_events, flag_text
from kvconform.flags.variables import Variables
from kvconform.support import limits
from kvconform.weightless.protocol import FOLLOWS_KV_EVENTS, RouterSettings, Routing

REPLICAS_SETTING = "the number of replicas"
"""The name of the replica count as a setting. If it is overridden, the file need not give the count."""
DISAGGREGATION = "prefill/decode disaggregation"
_KV_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_NO_EVENTS_ASSUMPTION = (
    "The router follows KV events, but the servers have no --kv-events-config that turns them on. So it sees "
    "no cached prefix. If they do publish events, set load.router.kv_events to true."
)


@dataclass(frozen=True)
class DescribedDeployment:
    """A `DescribedDeployment` is the vLLM deployment that a deployment file describes."""

    kind: str
    """The kind of file, as a phrase such as "a compose file"."""
    flags: tuple[Flag, ...]
    env: Variables = ()
    image: str | None = None
    replicas: int = 1
    """The number of replicas. Under prefill/decode disaggregation, only the decode replicas count."""
    prefill_replicas: int = 0
    routing: Routing | None = None
    router: str | None = None
    """The file's name for a router or routing policy that kvconform does not model."""
    router_settings: RouterSettings = field(default_factory=RouterSettings)
    router_gaps: tuple[str, ...] = ()
    """The router's settings and plugins that kvconform does not model."""
    external_ranks: int = 0
    decode: "DescribedDeployment | None" = None
    """The decode pool, if its flags or GPUs are not those of the prefill pool, which this then describes."""
    hardware: str | None = None
    unknown_gpu: str | None = None
    """The file's text for its GPU, if that does not name exactly one GPU that kvconform knows."""
    lmcache: LmcacheServerSettings = NO_SERVER
    lmcache_servers: int = 0
    """The number of LMCache servers that the file starts."""
    shares_filesystem: bool = False
    """True if the folder of vLLM's filesystem tier is the same for all replicas."""
    uncovered: tuple[str, ...] = ()
    assumed: tuple[str, ...] = field(default=(), compare=False)
    files: tuple[Path, ...] = field(default=(), compare=False)
    """All the files that the deployment was read from."""


def describe_deployment(
    kind: str, programs: list[DeclaredProcess], service: str | None, overridden: Collection[str]
) -> DescribedDeployment:
    """Return the deployment that a file's programs make up. `service` selects among several vLLM servers."""
    candidates, programs = select_servers(programs, service)
    pools = _pools(kind, candidates, overridden)
    servers = [server for _, members in pools for server in members]
    prefill = [process for process in servers if process.role == "prefill"]
    is_disaggregated = 0 < len(prefill) < len(servers)
    common, *others = (_on_its_gpus(*pool) for pool in pools)
    replicas = _replica_count(
        [process for process in servers if not (is_disaggregated and process.role == "prefill")], overridden
    )
    router = _with_events_of(find_router(programs, candidates), common.flags)
    lmcache_servers = _lmcache_servers(programs)
    uncovered = [part for process in servers for part in process.uncovered]
    if any(process.role for process in servers) and not is_disaggregated:
        uncovered.append(DISAGGREGATION)
    assumed = [line for process in servers for line in process.assumed]
    if replicas > 1 or len(prefill) > 1:
        assumed += router.assumed
    decode = next((pool for pool in others if pool != common), None)
    if decode and (decode.env, decode.image) != (common.env, common.image):
        uncovered.append("the decode pool's own image or environment variables")
    assumed += [
        f"The script {name} is not there, and is assumed to start no further vLLM server."
        for name in missing_scripts(programs)
    ]
    return replace(
        common,
        replicas=replicas,
        prefill_replicas=_replica_count(prefill, ()) if is_disaggregated else 0,
        routing=router.routing,
        router=router.unmodelled,
        router_settings=router.settings,
        router_gaps=router.uncovered,
        decode=decode,
        lmcache=next((settings for _, settings in lmcache_servers), NO_SERVER),
        lmcache_servers=_replica_count([process for process, _ in lmcache_servers], [REPLICAS_SETTING])
        if lmcache_servers
        else 0,
        shares_filesystem=_is_shared(filesystem_root(common.flags), servers),
        uncovered=tuple(dict.fromkeys(uncovered)),
        assumed=tuple(dict.fromkeys(assumed)),
        files=tuple(dict.fromkeys(servers[0].visible_files.read)),
    )


def _is_shared(folder: str | None, servers: Sequence[DeclaredProcess]) -> bool:
    """Return whether a folder is the same for all servers, as it is for those that a script starts."""
    if not folder:
        return False
    if len(servers) > 1 and not any(server.image or server.origin for server in servers):
        return True
    return all(any(map(PurePosixPath(folder).is_relative_to, server.shared_folders)) for server in servers)


def _with_events_of(router: DeclaredRouter, flags: tuple[Flag, ...]) -> DeclaredRouter:
    """Return the router without KV events, if it would follow them but the servers publish none."""
    if router.routing not in FOLLOWS_KV_EVENTS or enables_kv_events(flags):
        return router
    settings = structs.replace(router.settings, kv_events=False)
    return replace(router, settings=settings, assumed=(*router.assumed, _NO_EVENTS_ASSUMPTION))


def _on_its_gpus(pool: DescribedDeployment, servers: list[DeclaredProcess]) -> DescribedDeployment:
    hardware, unknown_gpu = find_hardware(servers)
    return replace(pool, hardware=hardware, unknown_gpu=unknown_gpu)


def _pools(
    kind: str, servers: list[DeclaredProcess], overridden: Collection[str]
) -> list[tuple[DescribedDeployment, list[DeclaredProcess]]]:
    """Return the deployment and the servers of the prefill pool, if there is one, and of all other servers.

    Raises InputError if the servers of a pool differ.
    """
    groups: dict[tuple[bool, DescribedDeployment, str], list[DeclaredProcess]] = defaultdict(list)
    for process in servers:
        server, written = reduce_to_one_replica(process, written_flags(process, overridden))
        flags = known_flags(server, written, overridden)
        env = engine_variables(server, flags, overridden)
        found = DescribedDeployment(kind, flags, env, server.image, external_ranks=server.external_ranks)
        role = _role(server, flags)
        groups[role != "prefill", found, server.namespace].append(replace(server, role=role))
    roles, _, namespaces = map(set, zip(*groups, strict=True))
    models = {flag_text(found.flags, MODEL_FLAG, "") for _, found, _ in groups}
    if len(groups) == len(roles) and len(namespaces) == len(models) == 1:
        return [(key[1], groups[key]) for key in sorted(groups, key=lambda key: key[0])]
    names = server_names(servers)
    fix = f"Choose one with --service: {', '.join(names)}." if len(names) > 1 else "Keep one of them."
    if len(roles) > 1:
        fix = f"All servers need the same model, and those of one pool the same flags. {fix}"
    count = len({key[1:] for key in groups})
    raise InputError(f"the file starts {count} different vLLM servers. {fix}")


def _role(server: DeclaredProcess, flags: Sequence[Flag]) -> str | None:
    """Return a server's prefill or decode role, from its labels, its `kv_role` or its name, or else None."""
    connector = " ".join(
        word for flag in flags if flag.setting == "--kv-transfer-config" for word in flag.words
    )
    named = re.search("prefill|decode", server.name) if connector else None
    by_connector = next((role for word, role in _KV_ROLES.items() if word in connector), None)
    return server.role or by_connector or (named[0] if named else None)


def _replica_count(servers: Sequence[DeclaredProcess], overridden: Collection[str]) -> int:
    """Return the number of replicas. If that is overridden, a count that cannot be read is taken as 1."""
    if REPLICAS_SETTING in overridden:
        with suppress(InputError):
            return _replica_count(servers, ())
        return 1
    if (replicas := count_replicas(servers) or 1) > limits.REPLICAS:
        raise InputError(
            f"the file has {replicas:,} replicas, which is over the limit of {limits.REPLICAS}. "
            "Give fewer with --replicas."
        )
    return replicas


def _lmcache_servers(
    programs: Sequence[DeclaredProcess],
) -> list[tuple[DeclaredProcess, LmcacheServerSettings]]:
    """Return each LMCache server among the programs, with its settings, which must all be the same."""
    named = [
        process for process in programs if "lmcache" in f"{process.name} {process.image} {process.words[:1]}"
    ]
    parsed = [
        parse_lmcache_server([part for word in process.words for part in word.split("=", 1)])
        for process in named
    ]
    found = [
        (process, settings) for process, settings in zip(named, parsed, strict=True) if settings != NO_SERVER
    ]
    if len({settings for _, settings in found}) > 1:
        raise InputError("the file starts LMCache servers with different settings. Keep one of them.")
    return found
