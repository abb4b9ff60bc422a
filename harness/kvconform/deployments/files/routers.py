"""The router in front of a deployment's replicas, and the rule of `load.routing` that is run for it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.unknowns import require_known
from kvconform.weightless.protocol import Routing

# By the words of production-stack's router, of vllm-router, of SGLang's and of Dynamo's.
_MODELLED: dict[str, Routing] = {
    "roundrobin": "round_robin",
    "round_robin": "round_robin",
    "session": "session",
    "consistent_hash": "session",
    "prefix": "prefix",
    "prefixaware": "prefix",
}
_NEAREST: dict[str, Routing] = {
    **dict.fromkeys(("kvaware", "cache_aware", "llm_d", "kv"), "prefix"),
    "power_of_two": "least_loaded",
}
_POLICY_FLAGS = ("--routing-logic", "--policy", "--router-mode")
_DEFAULT_POLICIES = {r"(vllm|sglang|sgl)[-_]router": "cache_aware", r"dynamo\.frontend": "round_robin"}
_LLM_D = re.compile(r"inference-extension/epp|llm-d-(inference-scheduler|router)\b")
# Their policy is in a config of their own.
_PROXIES = re.compile(r"\b(nginx|haproxy|envoy|traefik|caddy|litellm|aibrix|kong|router)\b")


@dataclass(frozen=True)
class DeclaredRouter:
    routing: Routing | None = None
    unmodelled: str | None = None
    """The file's own word for a router that `routing` only stands in for."""


def router_of(programs: Sequence[DeclaredProcess], servers: Sequence[DeclaredProcess]) -> DeclaredRouter:
    origins = {_pod(server) for server in servers} - {""}
    others = [one for one in programs if one not in servers]
    policies = [word for one in others if (word := _policy(one))]
    policies += [server.routing for server in servers if server.routing]
    # A proxy in a replica's own pod leads to that replica alone.
    policies += [
        found[1] for one in others if _pod(one) not in origins and (found := _PROXIES.search(_title(one)))
    ]
    if not policies:
        return DeclaredRouter()
    word = policies[0].replace("-", "_") if re.fullmatch(r"[\w-]{1,40}", policies[0]) else "unknown"
    return DeclaredRouter(_MODELLED[word]) if word in _MODELLED else DeclaredRouter(_NEAREST.get(word), word)


def _pod(process: DeclaredProcess) -> str:
    return process.origin.partition("/")[0]


def _title(process: DeclaredProcess) -> str:
    return f"{process.name} {process.image or ''} {''.join(process.words[:1])}"


def _policy(process: DeclaredProcess) -> str | None:
    title = _title(process)
    if _LLM_D.search(title):
        return "llm_d"
    if not re.search(r"router|dynamo\.frontend", title):
        return None
    words = [part for word in process.words for part in word.split("=", 1)]
    for name, value in itertools.pairwise(words):
        if name.replace("_", "-") in _POLICY_FLAGS:
            return require_known(value, name)
    program = title.removeprefix(process.name)
    return next((policy for name, policy in _DEFAULT_POLICIES.items() if re.search(name, program)), None)
