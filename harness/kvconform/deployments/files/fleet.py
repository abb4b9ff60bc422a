"""Of all that a file starts: its vLLM servers, how many there are, and what stands around them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvconform.deployments.files.placement import hardware_of
from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.replicas import as_one_replica, chosen, count_of, missing_scripts, names_of
from kvconform.deployments.files.routers import router_of
from kvconform.deployments.files.server import environment, known_flags, written_flags
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings, lmcache_server_in
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag
from kvconform.flags.variables import Variables
from kvconform.support import limits
from kvconform.weightless.protocol import Routing

REPLICAS = "the number of replicas"
"""Among the settings that are overridden, it says that the file need not tell that number."""
SPLIT = "prefill/decode disaggregation"
_KV_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


@dataclass(frozen=True)
class DescribedDeployment:
    kind: str
    flags: tuple[Flag, ...]
    env: Variables = ()
    image: str | None = None
    replicas: int = 1
    """With prefill replicas, these are the ones that decode."""
    prefill_replicas: int = 0
    routing: Routing | None = None
    router: str | None = None
    """The file's word for a router that kvconform does not model."""
    hardware: str | None = None
    unknown_gpu: str | None = None
    """The file's words for its GPU, where they are not those of exactly one that kvconform knows."""
    lmcache: LmcacheServerSettings = NO_SERVER
    has_lmcache_for_each: bool = False
    """The file starts as many LMCache servers as replicas."""
    uncovered: tuple[str, ...] = ()
    assumed: tuple[str, ...] = field(default=(), compare=False)
    files: tuple[Path, ...] = field(default=(), compare=False)
    """All that it was read from."""


def described(
    kind: str, programs: list[DeclaredProcess], service: str | None, overridden: Collection[str]
) -> DescribedDeployment:
    candidates, programs = chosen(programs, service)
    found, servers = _alike(kind, candidates, overridden)
    prefill = [one for one in servers if one.role == "prefill"]
    is_split = 0 < len(prefill) < len(servers)
    replicas = _count([one for one in servers if not (is_split and one.role == "prefill")], overridden)
    router = router_of(programs, candidates)
    hardware, unknown_gpu = hardware_of(servers)
    tiers = _lmcache_servers(programs)
    uncovered = [part for one in servers for part in one.uncovered]
    uncovered += [SPLIT] * (any(one.role for one in servers) and not is_split)
    assumed = [line for one in servers for line in one.assumed]
    assumed += [
        f"The script {name} is not there, and starts no further vLLM server."
        for name in missing_scripts(programs)
    ]
    return replace(
        found,
        replicas=replicas,
        prefill_replicas=_count(prefill, ()) if is_split else 0,
        routing=router.routing,
        router=router.unmodelled,
        hardware=hardware,
        unknown_gpu=unknown_gpu,
        lmcache=next((server for _, server in tiers), NO_SERVER),
        has_lmcache_for_each=_count([one for one, _ in tiers], [REPLICAS]) == replicas,
        uncovered=tuple(dict.fromkeys(uncovered)),
        assumed=tuple(dict.fromkeys(assumed)),
        files=tuple(dict.fromkeys(servers[0].disk.read)),
    )


def _alike(
    kind: str, servers: list[DeclaredProcess], overridden: Collection[str]
) -> tuple[DescribedDeployment, list[DeclaredProcess]]:
    """Return what all the servers share, and each with its role. Servers that differ are refused."""
    groups: dict[tuple[DescribedDeployment, str], list[DeclaredProcess]] = defaultdict(list)
    for process in servers:
        server, written = as_one_replica(process, written_flags(process, overridden))
        flags = known_flags(server, written, overridden)
        found = DescribedDeployment(kind, flags, environment(server, flags, overridden), server.image)
        groups[found, server.namespace].append(replace(server, role=_role(server, flags)))
    if len(groups) == 1:
        (((found, _), alike),) = groups.items()
        return found, alike
    names, roles = names_of(servers), {one.role for group in groups.values() for one in group}
    fix = f"Choose one with --service: {', '.join(names)}." if names[1:] else "Keep one."
    if "prefill" in roles:
        fix = f"Prefill and decode servers with different flags cannot be run together. {fix}"
    raise InputError(f"it starts {len(groups)} different vLLM servers. {fix}")


def _role(server: DeclaredProcess, flags: Sequence[Flag]) -> str | None:
    connector = " ".join(
        word for flag in flags if flag.setting == "--kv-transfer-config" for word in flag.words
    )
    named = re.search("prefill|decode", server.name) if connector else None
    by_connector = next((role for word, role in _KV_ROLES.items() if word in connector), None)
    return server.role or by_connector or (named[0] if named else None)


def _count(servers: Sequence[DeclaredProcess], overridden: Collection[str]) -> int:
    if REPLICAS in overridden:
        with suppress(InputError):
            return _count(servers, ())
        return 1
    if (replicas := count_of(servers) or 1) > limits.REPLICAS:
        raise InputError(
            f"it has {replicas:,} replicas, over the limit of {limits.REPLICAS}. Give fewer with --replicas."
        )
    return replicas


def _lmcache_servers(
    programs: Sequence[DeclaredProcess],
) -> list[tuple[DeclaredProcess, LmcacheServerSettings]]:
    named = [one for one in programs if "lmcache" in f"{one.name} {one.image} {one.words[:1]}"]
    read = [lmcache_server_in([part for word in one.words for part in word.split("=", 1)]) for one in named]
    found = [(one, server) for one, server in zip(named, read, strict=True) if server != NO_SERVER]
    if len({server for _, server in found}) > 1:
        raise InputError("it starts LMCache servers with different settings. Keep one.")
    return found
