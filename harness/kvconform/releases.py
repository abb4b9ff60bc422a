"""What differs between engine releases. Only the frozen rules of estimates/steps live elsewhere."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from kvconform.errors import InputError


@dataclass(frozen=True)
class VllmRules:
    since: str
    frees_unhashed_to_front: bool
    default_block_size: int

    @property
    def freeing_rule(self) -> str:
        return freeing_rule_name(self.frees_unhashed_to_front)


# Each boundary was read from the wheels on both sides: v1/core/block_pool.py and config/cache.py.
VLLM_RULES = (
    VllmRules(since="0", frees_unhashed_to_front=False, default_block_size=16),
    VllmRules(since="0.24.0", frees_unhashed_to_front=True, default_block_size=16),
    VllmRules(since="0.34.0", frees_unhashed_to_front=True, default_block_size=64),
)
ONCE_FOR_EACH_COPY = "a block's removal is announced for each of its copies"
ONCE_FOR_ALL_COPIES = "a block's removal is announced once for all its copies"
MODELS_BUILD_WITHOUT_A_GPU = "0.12.0"  # before it, every model needs the stand-in
MESSAGES_TAKE_A_SALT = "0.27.0"
GATED_VLLM = ("0.11.2", "0.22.1", "0.29.0", "0.32.0", "0.35.0", "0.36.0")


@dataclass(frozen=True)
class MemoryRules:
    """How a release sizes its cache. A run asks the release itself, so only `init` goes by these."""

    since: str
    utilization: float
    """The default of --gpu-memory-utilization."""
    has_extensible_cache: bool = False
    """It is on by default, and then the default utilization is 1."""


# Read from config/cache.py in the wheels on both sides of each boundary.
MEMORY_RULES = (
    MemoryRules(since="0", utilization=0.9),
    MemoryRules(since="0.20.0", utilization=0.92),
    MemoryRules(since="0.34.0", utilization=0.92, has_extensible_cache=True),
)


@dataclass(frozen=True)
class OffloadRules:
    """For vLLM's own CPU tier."""

    releases: tuple[str, ...]
    """Those on which the estimate was compared with live runs."""
    stores_output: bool
    refreshes_the_head: bool
    """After a load, it also counts as used what vLLM's own cache had of the prompt."""


OFFLOAD_RULES = (
    OffloadRules(releases=("0.22",), stores_output=True, refreshes_the_head=True),
    OffloadRules(releases=("0.23",), stores_output=False, refreshes_the_head=True),
    OffloadRules(releases=("0.35", "0.36"), stores_output=False, refreshes_the_head=False),
)


@dataclass(frozen=True)
class LmcacheRules:
    since: str
    lookup_skips_local: bool
    """The server is not asked for chunks that vLLM has. They count as hits, and are not stored again."""
    stores_output: bool
    """The connector also stores chunks that end within the output."""


# Read from the wheels on both sides: integration/vllm/lmcache_mp_connector.py.
LMCACHE_RULES = (
    LmcacheRules(since="0", lookup_skips_local=False, stores_output=True),
    LmcacheRules(since="0.5.6", lookup_skips_local=False, stores_output=False),
    LmcacheRules(since="0.5.7", lookup_skips_local=True, stores_output=False),
)
LMCACHE_DRIVES_WITHOUT_A_GPU = "0.5.0"  # before it, the mode that GPUs use needs CUDA
CHUNK_SIZE = 256
EVICTION_WATERMARK = 0.8
EVICTION_SHARE = 0.2
GATED_LMCACHE = ("0.4.7", "0.5.7.post1")


def freeing_rule_name(to_front: bool) -> str:
    return f"unhashed blocks are freed to the {'front' if to_front else 'back'}"


def parse_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise InputError(f"{text!r} is not a release number, such as {GATED_VLLM[-1]}") from None


def has_reached(version: str, since: str) -> bool:
    """A candidate or a nightly of a release has that release's rules."""
    return Version(_base(version)) >= Version(since)


def _base(version: str) -> str:
    return parse_version(version).base_version


def vllm_rules(version: str) -> VllmRules:
    return [rules for rules in VLLM_RULES if has_reached(version, rules.since)][-1]


def memory_rules(version: str | None) -> MemoryRules:
    """Return a release's rules. An unknown release, and a checkout without a number, get the newest."""
    if version is None or not has_reached(version, "0.2"):
        return MEMORY_RULES[-1]
    return [rules for rules in MEMORY_RULES if has_reached(version, rules.since)][-1]


def series_of(version: str) -> str:
    parsed = parse_version(version)
    return f"{parsed.major}.{parsed.minor}"


def is_newer_than_our_rules(vllm: str | None, lmcache: str | None = None) -> bool:
    """Its source was never read, so an estimate only supposes that it keeps the last known rules."""
    newer_vllm = vllm is not None and (
        parse_version(vllm).is_devrelease or Version(series_of(vllm)) > Version(series_of(GATED_VLLM[-1]))
    )
    return newer_vllm or (lmcache is not None and not has_reached(GATED_LMCACHE[-1], _base(lmcache)))


def removal_rule(version: str) -> str | None:
    """Return how a release announces removals in its KV events, or None if its source was never read."""
    return None if is_newer_than_our_rules(version) else ONCE_FOR_EACH_COPY


def offload_rules(version: str) -> OffloadRules | None:
    return next((rules for rules in OFFLOAD_RULES if series_of(version) in rules.releases), None)


def lmcache_rules(version: str) -> LmcacheRules:
    return [rules for rules in LMCACHE_RULES if has_reached(version, rules.since)][-1]


def unknown_release_notes(vllm: str | None, lmcache: str | None = None) -> list[str]:
    notes = []
    if vllm and parse_version(vllm).public not in GATED_VLLM:
        notes.append(
            f"vLLM {vllm} is not a release that kvconform has gated ({', '.join(GATED_VLLM)}). "
            f"It gets the nearest known rules: {vllm_rules(vllm).freeing_rule}."
        )
    if lmcache and parse_version(lmcache).public not in GATED_LMCACHE:
        notes.append(
            f"LMCache {lmcache} is not a release that kvconform has gated ({', '.join(GATED_LMCACHE)}). "
            "It gets the nearest known rules."
        )
    return notes
