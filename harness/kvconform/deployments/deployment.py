"""What a case asks to be served, and every size that follows from it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvconform.connectors.base import ConnectorConfig
from kvconform.errors import InputError
from kvconform.flags.parsing import SPECULATION_FLAG, Flag, json_of, last_of, size_in, text_of
from kvconform.flags.variables import Variables
from kvconform.models import shape
from kvconform.models.hardware import DEFAULT_HARDWARE, HARDWARE, Hardware
from kvconform.models.profiles import Profile
from kvconform.models.weights import Weights, as_loaded
from kvconform.releases import is_newer_than_our_rules, vllm_rules
from kvconform.support import limits
from kvconform.support.documents import Document, StoredStruct
from kvconform.tokenization.rendering import RenderSettings

SIZE_FLAGS = {
    "block_size": "--block-size",
    "num_blocks": "--num-gpu-blocks-override",
    "max_model_len": "--max-model-len",
}
CACHING_FLAG = "--enable-prefix-caching"
ADAPTERS_FLAG = "--enable-lora"
TP_FLAG = "--tensor-parallel-size"
QUANTIZATION_FLAG = "--quantization"
MEMORY_FLAG = "--kv-cache-memory-bytes"
DCP_FLAG = "--decode-context-parallel-size"
_DEFAULT_CACHE_TOKENS = 2**20
_SMALLEST_DEFAULT_BLOCK = 16


@dataclass(frozen=True)
class GuessedCache:
    end: str
    """Of the guess's range: low or high."""


class MeasuredCache(StoredStruct, frozen=True, omit_defaults=True):
    """The size of one GPU's cache as a server or --cache-tokens gave it, with the flags that it held for."""

    source: Literal["log", "metrics", "option"]
    bytes: int
    tp: int
    utilization: float | Literal["default"] | None = None
    """The server's --gpu-memory-utilization, stated or not. It is "default" where its release is unknown."""
    gpu_memory_utilization: float | None = None
    """What an earlier `init` wrote in place of `utilization`."""
    replaces: str | None = None
    """The size that the deployment file stated when --cache-tokens was given. Any other size there wins."""


@dataclass(frozen=True)
class Deployment:
    """Cases with equal deployments share a server. None leaves a choice to the engine."""

    profile: Profile
    block_size: int | None = None
    num_blocks: int | None = None
    max_model_len: int | None = None
    prefix_caching: bool = True
    flags: tuple[Flag, ...] = ()
    """The team's own serve flags, apart from those that the three sizes above stand for."""
    env: Variables = ()
    cache: GuessedCache | MeasuredCache | None = None
    """Its size, unless a flag or `num_blocks` states that."""
    tier: ConnectorConfig | None = None
    tp: int = 1
    dp: int = 1
    """Data-parallel ranks, each an engine with a cache of its own."""
    hardware: str | Hardware | None = None
    """The key of a known GPU, or the description of another."""
    quantization: str = ""
    extensible_cache: bool | None = None
    """Once it is `as_served`, these two keep what flags said that a weightless server is not given."""
    left_out_connectors: tuple[str, ...] = ()
    """KV connectors of the user's that are not run. They can still change the default size of the cache."""
    publishes_events: bool = False
    takes_images: bool = False
    chats: bool = False
    """It gets chat requests, and so needs a template."""
    chat_template: Path | None = None
    """In place of the tokenizer's."""
    reserved_for: str | None = None
    """A case whose aborts may leave the server unfit for another."""
    is_probe: bool = False
    """Its cache and its length are what the probes need, whatever flags the cases get."""
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    uncovered: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Parts of the team's deployment that change hits, and that are not run."""
    abbreviations: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Flags that were written short. Each release is asked whether they mean what we took them for."""
    unvouched: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Flags whose one-word value is passed on only if the release lists choices for that flag."""
    stated: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)
    """A short hash of each setting of the deployment file, and of each other flag that is not passed on."""
    overridden: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The settings whose stated value has no effect."""
    cache_origin: str | None = field(default=None, compare=False, repr=False)
    """Once it is `as_served`, where its cache's size is from. None for one that nobody gave."""

    @property
    def needs_lmcache(self) -> bool:
        return self.tier is not None and self.tier.package == "lmcache"

    @property
    def gpu(self) -> Hardware:
        if isinstance(self.hardware, Hardware):
            return self.hardware
        return HARDWARE[self.hardware or DEFAULT_HARDWARE]

    @property
    def hardware_name(self) -> str:
        return (
            self.hardware.name if isinstance(self.hardware, Hardware) else self.hardware or DEFAULT_HARDWARE
        )

    @property
    def weights(self) -> Weights:
        """The model's weights as this deployment loads them, on all its GPUs together."""
        if not self.profile.weights:
            raise InputError(
                f"the profile {self.profile.name} has no `weights`. `kvconform profile` writes them."
            )
        quantization = text_of(self.flags, QUANTIZATION_FLAG, self.quantization)
        return as_loaded(self.profile.weights, self.profile.config, quantization, self._is_float32)

    @property
    def _is_float32(self) -> bool:
        return text_of(self.flags, "--dtype", "auto") in ("float", "float32")

    @property
    def takes_adapters(self) -> bool:
        flag = last_of(self.flags, ADAPTERS_FLAG)
        return flag is not None and flag.is_on

    @property
    def rendering(self) -> RenderSettings:
        excludes = last_of(self.flags, "--exclude-tools-when-tool-choice-none")
        return RenderSettings(
            json_of(self.flags, "--default-chat-template-kwargs"),
            json_of(self.flags, "--reasoning-effort-map"),
            text_of(self.flags, "--anthropic-disabled-thinking-effort", "auto"),
            text_of(self.flags, "--chat-template-content-format", "auto"),
            excludes is not None and excludes.is_on,
        )

    @property
    def image_processor(self) -> Document | None:
        own = self.profile.image_processor
        return own and own | json_of(self.flags, "--mm-processor-kwargs")

    @property
    def served_names(self) -> list[str]:
        return text_of(self.flags, "--served-model-name", "").split()

    @property
    def longest_request(self) -> int:
        """A team's flags may stretch the model's own length, as by YaRN."""
        return self.max_model_len or self.profile.max_model_len

    def length_that_fits(self, vllm: str) -> int | str:
        """vLLM refuses to start unless its cache holds one request of the model's length."""
        if not self.num_blocks:
            return self.longest_request
        is_unusual = shape.unusual_layers(self.profile.config) or last_of(self.flags, SPECULATION_FLAG)
        if is_unusual or is_newer_than_our_rules(vllm):
            return "auto"
        default = _SMALLEST_DEFAULT_BLOCK if self.gpu.is_amd else vllm_rules(vllm).default_block_size
        block_tokens = (self.block_size or default) * self.context_shards
        return min(self.longest_request, (self.num_blocks - 1) * block_tokens)

    @property
    def kv_type(self) -> str:
        asked = text_of(self.flags, "--kv-cache-dtype", "auto")
        resolved = shape.own_kv_type(self.profile.config) if asked == "auto" else asked
        return "float32" if resolved == "auto" and self._is_float32 else resolved

    @property
    def bytes_per_token(self) -> int:
        """Of one copy of the KV."""
        return shape.kv_bytes_per_token(self.profile.config, self.kv_type)

    @property
    def gpus(self) -> int:
        """Of one engine. Once it is `as_served`, a flag that differs from the case's `tp` has won over it."""
        flag = last_of(self.flags, TP_FLAG)
        return (flag and size_in(flag)) or self.tp

    @property
    def context_shards(self) -> int:
        """The GPUs over which decode context parallelism spreads a request's tokens."""
        flag = last_of(self.flags, DCP_FLAG)
        return (flag and size_in(flag)) or 1

    @property
    def bytes_per_token_on_a_gpu(self) -> int:
        """What --kv-cache-memory-bytes pays for. A case's own `tp` wins over the flag."""
        gpus = self.tp if self.tp > 1 else self.gpus
        return self.bytes_per_token // (shape.kv_shards(self.profile.config, gpus) * self.context_shards)

    @property
    def cache_tokens(self) -> int:
        """The size of vLLM's own cache, for a worker that cannot take it from the flags."""
        memory = last_of(self.flags, MEMORY_FLAG)
        # A model without attention layers has no bytes for a token.
        if memory and (size := size_in(memory, limits.TIER_GIB * 2**30)) and self.bytes_per_token_on_a_gpu:
            return size // self.bytes_per_token_on_a_gpu
        return max(_DEFAULT_CACHE_TOKENS, 2 * self.profile.max_model_len)

    @property
    def tier_bytes(self) -> int | None:
        """Of all GPUs, also where ranks hold copies of a head. None for ample room."""
        if not (tier := self.tier) or tier.is_ample:
            return None
        if tier.gib:
            return shape.bytes_in(tier.gib) * (self.gpus if tier.kind.is_sized_for_one_gpu else 1)
        tokens = tier.num_tokens or tier.kind.chunk_tokens * (tier.num_chunks or 0)
        return tokens * self.bytes_per_token_on_a_gpu * self.gpus

    @property
    def tier_tokens(self) -> int | None:
        if not (self.tier and (size := self.tier_bytes)):
            return None
        unit = self.tier.kind.chunk_tokens
        return unit * shape.chunks_in(size / 2**30, self.bytes_per_token_on_a_gpu * self.gpus, unit)
