"""The cache rules that differ between vLLM and LMCache releases. Only estimates/steps has further ones."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from kvconform.errors import InputError


@dataclass(frozen=True)
class VllmRules:
    """The prefix cache rules of vLLM, from the release `since` until the next entry of `VLLM_RULES`."""

    since: str
    frees_unhashed_to_front: bool
    """If true, a freed block without a hash goes to the front of the free queue instead of the back."""
    default_block_size: int

    @property
    def freeing_rule(self) -> str:
        return freeing_rule_name(self.frees_unhashed_to_front)


# Source: v1/core/block_pool.py and config/cache.py, in the wheels before and after each change.
VLLM_RULES = (
    VllmRules(since="0", frees_unhashed_to_front=False, default_block_size=16),
    VllmRules(since="0.24.0", frees_unhashed_to_front=True, default_block_size=16),
    VllmRules(since="0.34.0", frees_unhashed_to_front=True, default_block_size=64),
)
# These are the two ways in which KV events can report the removal of a block that is cached twice.
ONCE_FOR_EACH_COPY = "a block's removal is announced for each of its copies"
ONCE_FOR_ALL_COPIES = "a block's removal is announced once for all its copies"
GPU_FREE_MODELS_SINCE = "0.12.0"
"""The first vLLM release whose model classes can be built without a GPU. Earlier ones need a stand-in
model."""
MESSAGES_API_SALT_SINCE = "0.27.0"
"""The first vLLM release whose /v1/messages endpoint honours `cache_salt`."""
FILESYSTEM_TIER_SINCE = "0.27.0"
"""The first vLLM release whose filesystem tier has the functions that kvconform replaces."""
TESTED_VLLM = ("0.11.2", "0.22.1", "0.29.0", "0.32.0", "0.35.0", "0.36.0")
"""The vLLM releases that kvconform has been tested with, oldest first."""


@dataclass(frozen=True)
class MemoryRules:
    """How a vLLM release sizes its KV cache.

    Only `init` uses these rules, since a run asks the release itself.
    """

    since: str
    utilization: float
    """The default of --gpu-memory-utilization."""
    has_extensible_cache: bool = False
    """If true, the extensible KV cache is on by default, and while it is on the default utilization is 1."""


# Source: config/cache.py, in the wheels before and after each change.
MEMORY_RULES = (
    MemoryRules(since="0", utilization=0.9),
    MemoryRules(since="0.20.0", utilization=0.92),
    MemoryRules(since="0.34.0", utilization=0.92, has_extensible_cache=True),
)


@dataclass(frozen=True)
class OffloadRules:
    """The rules of vLLM's built-in CPU offloading tier in some releases."""

    releases: tuple[str, ...]
    """The release series on which the estimate was compared with live runs."""
    stores_output: bool
    refreshes_local_hit: bool
    """If true, a fetch also marks as recently used the start of the prompt that the GPU's cache supplied."""


OFFLOAD_RULES = (
    OffloadRules(releases=("0.22",), stores_output=True, refreshes_local_hit=True),
    OffloadRules(releases=("0.23",), stores_output=False, refreshes_local_hit=True),
    OffloadRules(releases=("0.35", "0.36"), stores_output=False, refreshes_local_hit=False),
)


@dataclass(frozen=True)
class LmcacheRules:
    """The rules of LMCache's connector, from the release `since` until the next entry of `LMCACHE_RULES`."""

    since: str
    lookup_skips_local: bool
    """If true, the lookup skips chunks that the GPU's cache has. They count as hits, and are not stored
    again."""
    stores_output: bool
    """If true, the connector also stores chunks that end within the output."""


# Source: integration/vllm/lmcache_mp_connector.py, in the wheels before and after each change.
LMCACHE_RULES = (
    LmcacheRules(since="0", lookup_skips_local=False, stores_output=True),
    LmcacheRules(since="0.5.6", lookup_skips_local=False, stores_output=False),
    LmcacheRules(since="0.5.7", lookup_skips_local=True, stores_output=False),
)
GPU_FREE_LMCACHE_DRIVEN_SINCE = "0.5.0"
"""The first LMCache release whose `lmcache_driven` transfer mode, which GPUs use, runs without CUDA."""
CHUNK_SIZE = 256
"""LMCache's default chunk size, in tokens."""
EVICTION_WATERMARK = 0.8
"""The share of its capacity at which LMCache's server starts to evict."""
EVICTION_SHARE = 0.2
"""The share of its chunks that LMCache's server evicts in one round."""
TESTED_LMCACHE = ("0.4.7", "0.5.7.post1")
"""The LMCache releases that kvconform has been tested with, oldest first."""


def freeing_rule_name(to_front: bool) -> str:
    return f"unhashed blocks are freed to the {'front' if to_front else 'back'}"


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise InputError(f"{text!r} is not a release number, such as {TESTED_VLLM[-1]}") from None


def has_reached(version: str, since: str) -> bool:
    """Return whether `version` is at least `since`.

    A release candidate or a nightly counts as its release.
    """
    return Version(_base_version(version)) >= Version(since)


def _base_version(version: str) -> str:
    return parse_version(version).base_version


def vllm_rules(version: str) -> VllmRules:
    return [rules for rules in VLLM_RULES if has_reached(version, rules.since)][-1]


def memory_rules(version: str | None) -> MemoryRules:
    """Return a release's memory rules, or the newest for an unknown version or an unnumbered checkout."""
    if version is None or not has_reached(version, "0.2"):
        return MEMORY_RULES[-1]
    return [rules for rules in MEMORY_RULES if has_reached(version, rules.since)][-1]


def series_of(version: str) -> str:
    """Return a version's major and minor number, such as "0.35" for 0.35.1."""
    parsed = parse_version(version)
    return f"{parsed.major}.{parsed.minor}"


def is_newer_than_known_rules(vllm: str | None, lmcache: str | None = None) -> bool:
    """Return whether either release is newer than those that kvconform has rules for.

    A development build of vLLM always counts as newer. The estimate for such a release only assumes that the
    last known rules still hold.
    """
    newer_vllm = vllm is not None and (
        parse_version(vllm).is_devrelease or Version(series_of(vllm)) > Version(series_of(TESTED_VLLM[-1]))
    )
    return newer_vllm or (lmcache is not None and not has_reached(TESTED_LMCACHE[-1], _base_version(lmcache)))


def removal_rule(version: str) -> str | None:
    """Return how a release's KV events report removals, or None if it is newer than the known rules."""
    return None if is_newer_than_known_rules(version) else ONCE_FOR_EACH_COPY


def offload_rules(version: str) -> OffloadRules | None:
    return next((rules for rules in OFFLOAD_RULES if series_of(version) in rules.releases), None)


def lmcache_rules(version: str) -> LmcacheRules:
    return [rules for rules in LMCACHE_RULES if has_reached(version, rules.since)][-1]


def unknown_release_notes(vllm: str | None, lmcache: str | None = None) -> list[str]:
    """Return a warning for each of the releases that kvconform has not been tested with."""
    notes = []
    if vllm and parse_version(vllm).public not in TESTED_VLLM:
        notes.append(
            f"vLLM {vllm} is not a release that kvconform was tested with ({', '.join(TESTED_VLLM)}). "
            f"Its hits are estimated with the nearest known rules: {vllm_rules(vllm).freeing_rule}."
        )
    if lmcache and parse_version(lmcache).public not in TESTED_LMCACHE:
        notes.append(
            f"LMCache {lmcache} is not a release that kvconform was tested with "
            f"({', '.join(TESTED_LMCACHE)}). Its hits are estimated with the nearest known rules."
        )
    return notes
