"""The rules for which vLLM and LMCache environment variables are passed on to a server, or stored."""

import re
from collections.abc import Mapping

Variables = tuple[tuple[str, str], ...]
"""Environment variables as (name, value) pairs, sorted by name."""

_PREFIXES = ("VLLM_", "LMCACHE_")
_SECRETS = "KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|AUTH|CONNECTION_STRING|ACCOUNT"
_REASONS = {
    "it may be a secret": _SECRETS,
    "it names an address, a file or code outside the case": (
        "HOST|HOSTNAME|IPS?|PORTS?|ADDR|ADDRESS|URLS?|ENDPOINT|PATH|DIR|ROOT|FILE|FOLDER|HOME|PLUGINS|ID"
        "|MODELSCOPE|RESOLVER|IMPORTS"
    ),
    "it would connect to another server": (
        "CONTROLLER|P2P|ENABLE_PD|NIXL|API_SERVER|PLUGIN|EXTRA_CONFIG|EXTERNAL"
    ),
    "it only describes a container image, or is only read by a start-up script": (
        "BUILD|IMAGE_TAG|ADDITIONAL_ARGS|EXTRA_ARGS"
    ),
    "kvconform sets up the server's logging and processes itself": (
        "LOG|LOGGING|USAGE|TRACK|TRACE|DP|RAY|MULTIPROC|MULTIPROCESSING|DEV_MODE|RUNTIME_LORA_UPDATING"
    ),
    "a weightless server loads no weights and runs no GPU kernels": (
        "TARGET_DEVICE|CUDA|CUDAGRAPH|NCCL|COMPILE|FLASHINFER|DEEP_GEMM|DEEPEP|AITER|TRTLLM|MARLIN|CUTLASS"
        "|LAYERWISE|BLENDING"
    ),
}


def is_engine_variable(name: str) -> bool:
    """Return whether an environment variable belongs to vLLM or LMCache, going by its prefix."""
    return name.startswith(_PREFIXES)


def may_be_secret(name: str) -> bool:
    """Return whether a variable's name suggests that its value is a secret, as HF_TOKEN does."""
    return bool(re.search(rf"(^|_)({_SECRETS})(_|$)", name.upper()))


def why_left_out(name: str) -> str | None:
    """Return the reason why a variable is not passed on to a server, or None if its name allows that."""
    if not is_engine_variable(name):
        return f"its name begins with neither {' nor '.join(_PREFIXES)}"
    return next((reason for reason, words in _REASONS.items() if re.search(rf"_({words})(_|$)", name)), None)


def as_zero_or_one(value: str) -> str:
    """Reduce a variable's value to "0" for off or "1" for on.

    Nothing more is kept of a variable that is not passed on, since replicas differ in values such as ports.
    """
    return "0" if value.lower() in ("", "0", "false", "none") else "1"


def lmcache_variables(settings: Mapping[str, object]) -> dict[str, str]:
    """Return LMCache's config settings as the equivalent LMCACHE_* variables.

    The rules for variables, such as `why_left_out`, then apply to the settings too.
    """
    return {
        f"LMCACHE_{str(key).upper()}": ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in settings.items()
        if value is not None
    }


def as_variables(mapping: Mapping[str, object]) -> Variables:
    """Return a mapping as sorted (name, text) pairs. YAML's booleans become the 1 and 0 that vLLM reads."""
    texts = {name: str(int(value) if isinstance(value, bool) else value) for name, value in mapping.items()}
    return tuple(sorted(texts.items()))
