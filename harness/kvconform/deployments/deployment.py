"""`Deployment`, which describes the server that a case needs, and the cache sizes that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from kvconform.connectors.base import ConnectorConfig
from kvconform.errors import InputError
from kvconform.flags.parsing import SPECULATION_FLAG, Flag, flag_json, flag_text, last_flag, parse_size_flag
from kvconform.flags.variables import Variables
from kvconform.models import shape
from kvconform.models.hardware import DEFAULT_HARDWARE, HARDWARE, Hardware
from kvconform.models.profiles import Profile
from kvconform.models.weights import Weights, apply_load_flags
from kvconform.releases import is_newer_than_known_rules, vllm_rules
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
STAGES_FLAG = "--pipeline-parallel-size"
DCP_FLAG = "--decode-context-parallel-size"
_DEFAULT_CACHE_TOKENS = 2**20
_SMALLEST_DEFAULT_BLOCK = 16


@dataclass(frozen=True)
class GuessedCache:
    """A `GuessedCache` asks for a KV cache size that is guessed from the GPU's memory and the weights."""

    end: str
    """The end of the guessed range to use: "low" or "high"."""


class MeasuredCache(StoredStruct, frozen=True, omit_defaults=True):
    """A `MeasuredCache` is the size of one GPU's KV cache, as a server or --cache-tokens gave it.

    The TP size and the memory utilization at which the size was measured are kept with it.
    """

    source: Literal["log", "metrics", "option"]
    bytes: int
    tp: int
    utilization: float | Literal["default"] | None = None
    """The server's --gpu-memory-utilization, or "default" if no flag set it and the release is unknown."""
    gpu_memory_utilization: float | None = None
    """The field that earlier versions of `init` wrote in place of `utilization`."""
    replaces: str | None = None
    """The size flags of the deployment file that --cache-tokens replaced. If they change, they win again."""


@dataclass(frozen=True)
class Deployment:
    """A `Deployment` is what a case asks to be served: a model, its serve flags and any KV connector.

    Cases with equal deployments share a server. A size of None leaves the choice to the engine.
    """

    profile: Profile
    block_size: int | None = None
    num_blocks: int | None = None
    max_model_len: int | None = None
    prefix_caching: bool = True
    flags: tuple[Flag, ...] = ()
    """The user's serve flags, apart from those for `block_size`, `num_blocks` and `max_model_len`."""
    env: Variables = ()
    cache: GuessedCache | MeasuredCache | None = None
    """The case's `engine.cache`, which sizes the KV cache unless a flag or `num_blocks` does."""
    connector: ConnectorConfig | None = None
    tp: int = 1
    dp: int = 1
    """The number of data-parallel ranks. Each rank is an engine with its own KV cache."""
    external_ranks: int = 0
    """The whole data-parallel size, if the ranks are spread over replicas behind a load balancer."""
    decode: "Deployment | None" = None
    """The decode pool, if its flags or GPUs are not those of the prefill pool, which this then describes."""
    hardware: str | Hardware | None = None
    """The name of a GPU that kvconform knows, or the description of any other GPU."""
    quantization: str = ""
    """The user's --quantization, which `resolve_deployment` keeps here because it is not passed on."""
    extensible_cache: bool | None = None
    """True or False if the user's flags turn the extensible KV cache on or off.

    `resolve_deployment` keeps the choice here, because those flags are not passed on.
    """
    left_out_connectors: tuple[str, ...] = ()
    """The user's KV connectors that are not run. They can still change the default size of the KV cache."""
    publishes_events: bool = False
    takes_images: bool = False
    uses_chat: bool = False
    """True if the server gets chat requests, and so needs a chat template."""
    chat_template: Path | None = None
    """A chat template to use in place of the tokenizer's."""
    reserved_for: str | None = None
    """The name of a case that gets the server to itself, because its aborts may leave the server unusable."""
    is_probe: bool = False
    """True for the server of the behaviour probes, whose cache size and length --vllm-arg cannot change."""
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Sentences that tell the user how kvconform adjusted the deployment."""
    uncovered: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The parts of the user's deployment that affect hits, but that kvconform does not run.

    A comparison merges these names from two run records by their text, so their wording must stay stable.
    """
    abbreviations: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The flag names that the user abbreviated. Each release is asked to confirm what they stand for."""
    flags_needing_choices: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The flags whose one-word value is passed on only if the release lists choices for the flag."""
    setting_hashes: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)
    """A short hash of each setting of the deployment file, and of each other flag that is not passed on."""
    overridden: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The settings whose value in the deployment file has no effect on the case."""
    cache_origin: str | None = field(default=None, compare=False, repr=False)
    """A phrase that says where the KV cache's size came from, or None if no size was given.

    `resolve_deployment` sets it. Run records are compared on it, so its wording must stay stable.
    """

    def for_each_pool(self, change: Callable[["Deployment"], "Deployment"]) -> "Deployment":
        """Return the deployment with the same change made to it and to its decode pool."""
        return replace(change(self), decode=self.decode and change(self.decode))

    def for_bare_tokens(self) -> "Deployment":
        """Return the deployment with one rank, and without the features that only a server's checks use."""
        return replace(
            self,
            dp=1,
            external_ranks=0,
            uses_chat=False,
            chat_template=None,
            publishes_events=False,
            takes_images=False,
            reserved_for=None,
        )

    @property
    def guess_end(self) -> str | None:
        """Return which end of a guessed range the cache's size is, or None if the size is no guess."""
        return self.cache.end if isinstance(self.cache, GuessedCache) else None

    @property
    def needs_lmcache(self) -> bool:
        return self.connector is not None and self.connector.package == "lmcache"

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
        """The size of the model's weights as this deployment loads them, summed over all its GPUs."""
        if not self.profile.weights:
            raise InputError(
                f"the profile {self.profile.name} has no `weights` key, which gives the size of the model's "
                "weights. Write the profile again with `kvconform profile`."
            )
        quantization = flag_text(self.flags, QUANTIZATION_FLAG, self.quantization)
        return apply_load_flags(self.profile.weights, self.profile.config, quantization, self._is_float32)

    @property
    def _is_float32(self) -> bool:
        return flag_text(self.flags, "--dtype", "auto") in ("float", "float32")

    @property
    def takes_adapters(self) -> bool:
        flag = last_flag(self.flags, ADAPTERS_FLAG)
        return flag is not None and flag.is_on

    @property
    def rendering(self) -> RenderSettings:
        """The serve flags that change how a chat request is rendered into a prompt."""
        excludes = last_flag(self.flags, "--exclude-tools-when-tool-choice-none")
        return RenderSettings(
            flag_json(self.flags, "--default-chat-template-kwargs"),
            flag_json(self.flags, "--reasoning-effort-map"),
            flag_text(self.flags, "--anthropic-disabled-thinking-effort", "auto"),
            flag_text(self.flags, "--chat-template-content-format", "auto"),
            excludes is not None and excludes.is_on,
        )

    @property
    def image_processor(self) -> Document | None:
        """The model's image processor config, with --mm-processor-kwargs applied."""
        config = self.profile.image_processor
        if not config:
            return config
        return config | flag_json(self.flags, "--mm-processor-kwargs")

    @property
    def served_names(self) -> list[str]:
        return flag_text(self.flags, "--served-model-name", "").split()

    @property
    def longest_request(self) -> int:
        """The limit on prompt plus output tokens. Flags can raise it above the model's, as with YaRN."""
        return self.max_model_len or self.profile.max_model_len

    def length_that_fits(self, vllm: str) -> int | str:
        """Return a --max-model-len that fits in the KV cache, or "auto" to have vLLM find one.

        vLLM refuses to start unless its cache holds one request of that length.
        """
        if not self.num_blocks:
            return self.longest_request
        has_complex_layout = shape.non_full_attention_kind(self.profile.config) or last_flag(
            self.flags, SPECULATION_FLAG
        )
        if has_complex_layout or is_newer_than_known_rules(vllm):
            return "auto"
        default = _SMALLEST_DEFAULT_BLOCK if self.gpu.is_amd else vllm_rules(vllm).default_block_size
        block_tokens = (self.block_size or default) * self.context_shards
        return min(self.longest_request, (self.num_blocks - 1) * block_tokens)

    @property
    def kv_type(self) -> str:
        """The KV cache's dtype, from the flags or a quantized checkpoint. "auto" means the model's dtype."""
        requested = flag_text(self.flags, "--kv-cache-dtype", "auto")
        resolved = shape.checkpoint_kv_type(self.profile.config) if requested == "auto" else requested
        return "float32" if resolved == "auto" and self._is_float32 else resolved

    @property
    def bytes_per_token(self) -> int:
        """The bytes of KV for one token, without any copies that tensor parallelism makes."""
        return shape.kv_bytes_per_token(self.profile.config, self.kv_type)

    @property
    def gpus(self) -> int:
        """The number of GPUs of one pipeline stage: --tensor-parallel-size, or else the case's `tp`.

        After `resolve_deployment`, the flag differs from the case's `tp` only if it has overridden it.
        """
        flag = last_flag(self.flags, TP_FLAG)
        size = parse_size_flag(flag) if flag else None
        return size or self.tp

    @property
    def stages(self) -> int:
        """The number of pipeline-parallel stages."""
        flag = last_flag(self.flags, STAGES_FLAG)
        return (flag and parse_size_flag(flag, limits.RANKS)) or 1

    @property
    def engine_gpus(self) -> int:
        return self.gpus * self.stages

    @property
    def expert_ranks(self) -> int:
        """The number of data-parallel ranks that divide the experts among them, and so step together."""
        return max(self.external_ranks, self.dp)

    @property
    def context_shards(self) -> int:
        """The number of GPUs over which decode context parallelism spreads a request's tokens."""
        flag = last_flag(self.flags, DCP_FLAG)
        size = parse_size_flag(flag) if flag else None
        return size or 1

    @property
    def bytes_per_token_per_gpu(self) -> int:
        """The bytes of KV that one token takes on each GPU, out of --kv-cache-memory-bytes.

        A case's `tp` above 1 overrides --tensor-parallel-size. Of pipeline stages, the largest counts.
        """
        gpus = self.tp if self.tp > 1 else self.gpus
        size = self.bytes_per_token // (shape.kv_shards(self.profile.config, gpus) * self.context_shards)
        if self.stages == 1:
            return size
        layers = int(shape.text_model(self.profile.config)["num_hidden_layers"])
        return size * -(-layers // self.stages) // layers

    @property
    def cache_tokens(self) -> int:
        """The capacity of the GPU KV cache in tokens, for a worker that cannot take it from the flags."""
        memory = last_flag(self.flags, MEMORY_FLAG)
        # A model without attention layers has 0 bytes of KV per token.
        if (
            memory
            and (size := parse_size_flag(memory, limits.TIER_GIB * 2**30))
            and self.bytes_per_token_per_gpu
        ):
            return size // self.bytes_per_token_per_gpu
        return max(_DEFAULT_CACHE_TOKENS, 2 * self.profile.max_model_len)

    @property
    def tier_bytes(self) -> int | None:
        """The capacity in bytes of the KV connector's cache, or None if there is none or it is unbounded.

        It is summed over all GPUs, so a KV head that several ranks hold counts once for each.
        """
        if not (connector := self.connector) or connector.is_unbounded:
            return None
        if connector.gib:
            return shape.gib_to_bytes(connector.gib) * (
                self.engine_gpus if connector.kind.is_sized_for_one_gpu else 1
            )
        tokens = connector.num_tokens or connector.kind.chunk_tokens * (connector.num_chunks or 0)
        return tokens * self.bytes_per_token_per_gpu * self.engine_gpus

    @property
    def tier_tokens(self) -> int | None:
        """The capacity in tokens of the KV connector's cache, or None if there is none or it is unbounded."""
        if not (self.connector and (size := self.tier_bytes)):
            return None
        chunk_tokens = self.connector.kind.chunk_tokens
        return chunk_tokens * shape.chunks_that_fit(
            size / 2**30, self.bytes_per_token_per_gpu * self.engine_gpus, chunk_tokens
        )
