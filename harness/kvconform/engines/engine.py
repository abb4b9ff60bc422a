"""A running vLLM, whoever started it, as the checks see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kvconform.engines.client import Client, Reply
from kvconform.errors import InputError, Unsupported
from kvconform.models.profiles import Profile
from kvconform.support.documents import Document

WEIGHTLESS_ALIAS = "kvconform-weightless"
"""A second model name, by which a weightless server is known even when it is reached by URL."""


@dataclass(frozen=True)
class Geometry:
    block_size: int
    num_blocks: int
    prefix_caching: bool
    max_model_len: int
    num_chunks: int | None = None
    """Known only for an LMCache of our own. Another's is taken to have ample room."""
    chunk_size: int | None = None


@dataclass(frozen=True)
class Lmcache:
    version: str
    client: Client | None = None
    lookup_logs: Path | None = None


@dataclass(frozen=True)
class Engine:
    version: str
    client: Client = field(repr=False)
    model: str = field(repr=False)
    geometry: Geometry = field(repr=False)
    weightless: bool = field(repr=False)
    log: Path | None = field(default=None, repr=False)
    ours: bool = False
    """We started it, so it must be able to do all that the checks ask."""
    may_reset: bool = False
    lmcache: Lmcache | None = field(default=None, repr=False)
    restart_vllm: Callable[[], None] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return f"vLLM {self.version}" + (f" with LMCache {self.lmcache.version}" if self.lmcache else "")

    def request(self, body: Document, salt: str) -> Document:
        split = {"kv_transfer_params": {"cached_token_stats": True}} if self.lmcache else {}
        return body | split | {"model": self.model, "cache_salt": salt, "stream": False}

    def complete(self, body: Document, salt: str, request_id: str | None = None) -> Reply:
        return Reply.parse(self.client.json("/v1/completions", self.request(body, salt), request_id))


def served_model(client: Client, profile: Profile, wanted: str | None = None) -> Document:
    """The entry of /v1/models to use."""
    models: dict[str, Document] = {model["id"]: model for model in client.json("/v1/models")["data"]}
    names = [wanted] if wanted else [profile.tokenizer, profile.name]
    # Aliases of one model share a root, and then any of them will do.
    if not wanted and len({model.get("root") or name for name, model in models.items()}) == 1:
        names += models
    name = next((name for name in names if name in models), None)
    if name is None:
        raise InputError(
            f"the server has the models {', '.join(models)}. Name {profile.name}'s with --vllm-model."
        )
    return models[name]


def read_geometry(client: Client, model: Document) -> Geometry:
    configs = client.metrics().named("vllm:cache_config_info")
    if len(configs) > 1:
        raise Unsupported("the server has several engines, each with its own cache. Point --vllm-url at one.")
    try:
        labels = configs[0].labels
        caching = {"True": True, "False": False}[labels["enable_prefix_caching"]]
        return Geometry(
            int(labels["block_size"]), int(labels["num_gpu_blocks"]), caching, int(model["max_model_len"])
        )
    except (IndexError, KeyError, TypeError, ValueError):
        raise Unsupported(
            "the server does not give its geometry in vllm:cache_config_info and /v1/models. "
            "Expose /metrics, and start it without --disable-log-stats."
        ) from None
