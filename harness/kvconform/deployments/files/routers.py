"""Detection of the router in front of a deployment's replicas, and of the `load.routing` that models it."""

import itertools
import re
from collections.abc import Sequence

from msgspec import convert

from kvconform.deployments.files.llm_d import llm_d_router, parse_setting
from kvconform.deployments.files.processes import DeclaredProcess, DeclaredRouter
from kvconform.deployments.files.unknowns import require_known
from kvconform.weightless.protocol import RouterSettings, Routing

# The keys are the policy names of vllm-router, and of the routers of production-stack, SGLang and Dynamo.
_MODELLED: dict[str, Routing] = {
    "roundrobin": "round_robin",
    "round_robin": "round_robin",
    "session": "session",
    "consistent_hash": "session",
    "prefix": "prefix",
    "prefixaware": "prefixaware",
    "random": "random",
    "cache_aware": "cache_aware",
    "kv": "dynamo",
}
_NEAREST: dict[str, Routing] = {"kvaware": "prefix", "power_of_two": "least_loaded"}
_CACHE_AWARE_FLAGS = ("--cache-threshold", "--balance-abs-threshold", "--balance-rel-threshold")
_DYNAMO_TUNING = re.compile(r"--(no-)?(router-(?!mode)|kv-(?!cache-block-size))[a-z-]{1,50}")
_POLICY_FLAGS = ("--routing-logic", "--policy", "--router-mode")
_DEFAULT_POLICIES = {r"(vllm|sglang|sgl)[-_]router": "cache_aware", r"dynamo\.frontend": "round_robin"}
_LLM_D = re.compile(r"inference-extension/epp|llm-d-(inference-scheduler|router)\b")
# These proxies keep their routing policy in a separate config, which is not read.
_PROXIES = re.compile(r"\b(nginx|haproxy|envoy|traefik|caddy|litellm|aibrix|kong|router)\b")


def find_router(programs: Sequence[DeclaredProcess], servers: Sequence[DeclaredProcess]) -> DeclaredRouter:
    """Return the routing policy of the router, Service or proxy in front of the vLLM servers."""
    origins = {_pod(server) for server in servers} - {""}
    others = [program for program in programs if program not in servers]
    policies = [(word, _options(program)) for program in others if (word := _policy(program))]
    services = [server.routing for server in servers if server.routing]
    # A proxy in a replica's own pod leads to that replica alone.
    proxies = [
        found[1]
        for program in others
        if _pod(program) not in origins and (found := _PROXIES.search(_identifying_text(program)))
    ]
    # A plain Service decides only if nothing else is in front of the replicas.
    policies += [(word, {}) for word in sorted([*services, *proxies], key=lambda word: word == "random")]
    if not policies:
        return DeclaredRouter()
    word, options = policies[0]
    word = word.replace("-", "_") if re.fullmatch(r"[\w-]{1,40}", word) else "unknown"
    if word == "llm_d":
        return llm_d_router(servers[0].picker_configs, options)
    if word not in _MODELLED:
        return DeclaredRouter(_NEAREST.get(word), word)
    thresholds = {
        name[2:].replace("-", "_"): parse_setting(require_known(options[name], name), name)
        for name in _CACHE_AWARE_FLAGS
        if name in options and word == "cache_aware"
    }
    uncovered = [f"Dynamo's {name}" for name in options if word == "kv" and _DYNAMO_TUNING.fullmatch(name)]
    return DeclaredRouter(
        _MODELLED[word], settings=convert(thresholds, RouterSettings), uncovered=tuple(uncovered)
    )


def _options(process: DeclaredProcess) -> dict[str, str]:
    """Return each option on a router's command line, with the word that follows it."""
    words = [part for word in process.words for part in (word.split("=", 1) if word[:1] == "-" else [word])]
    pairs = itertools.pairwise([*words, ""])
    return {name.replace("_", "-"): value for name, value in pairs if name.startswith("--")}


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
    for name, value in _options(process).items():
        if name in _POLICY_FLAGS:
            return require_known(value, name)
    program = identity.removeprefix(process.name)
    return next((policy for name, policy in _DEFAULT_POLICIES.items() if re.search(name, program)), None)
