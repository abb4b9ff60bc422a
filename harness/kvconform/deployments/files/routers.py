"""Detection of the router in front of a deployment's replicas, and of the `load.routing` that models it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvconform.deployments.files.processes import DeclaredProcess
from kvconform.deployments.files.unknowns import require_known
from kvconform.weightless.protocol import Routing

# The keys are the policy names of vllm-router, and of the routers of production-stack, SGLang and Dynamo.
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
# These proxies keep their routing policy in a separate config, which is not read.
_PROXIES = re.compile(r"\b(nginx|haproxy|envoy|traefik|caddy|litellm|aibrix|kong|router)\b")


@dataclass(frozen=True)
class DeclaredRouter:
    """A `DeclaredRouter` is the routing policy that a deployment file sets, as kvconform models it."""

    routing: Routing | None = None
    unmodelled: str | None = None
    """The file's name for the router or its policy, if `routing` only approximates it."""


def find_router(programs: Sequence[DeclaredProcess], servers: Sequence[DeclaredProcess]) -> DeclaredRouter:
    """Return the routing policy of the router, Service or proxy in front of the vLLM servers."""
    origins = {_pod(server) for server in servers} - {""}
    others = [program for program in programs if program not in servers]
    policies = [word for program in others if (word := _policy(program))]
    policies += [server.routing for server in servers if server.routing]
    # A proxy in a replica's own pod leads to that replica alone.
    policies += [
        found[1]
        for program in others
        if _pod(program) not in origins and (found := _PROXIES.search(_identifying_text(program)))
    ]
    if not policies:
        return DeclaredRouter()
    word = policies[0].replace("-", "_") if re.fullmatch(r"[\w-]{1,40}", policies[0]) else "unknown"
    return DeclaredRouter(_MODELLED[word]) if word in _MODELLED else DeclaredRouter(_NEAREST.get(word), word)


def _pod(process: DeclaredProcess) -> str:
    """Return the id of a process's pod, or of its container if it has no pod."""
    return process.origin.partition("/")[0]


def _identifying_text(process: DeclaredProcess) -> str:
    """Return a process's name, image and program as one string, in which a router can be recognised."""
    return f"{process.name} {process.image or ''} {''.join(process.words[:1])}"


def _policy(process: DeclaredProcess) -> str | None:
    """Return the name of a router's policy, from its flags or its default, or None if there is none."""
    identity = _identifying_text(process)
    if _LLM_D.search(identity):
        return "llm_d"
    if not re.search(r"router|dynamo\.frontend", identity):
        return None
    words = [part for word in process.words for part in word.split("=", 1)]
    for name, value in itertools.pairwise(words):
        if name.replace("_", "-") in _POLICY_FLAGS:
            return require_known(value, name)
    program = identity.removeprefix(process.name)
    return next((policy for name, policy in _DEFAULT_POLICIES.items() if re.search(name, program)), None)
