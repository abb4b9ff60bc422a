"""The shapes of vLLM's answers."""

from msgspec import Struct

from kvconform.clients.http import HttpClient
from kvconform.connectors.base import Connector
from kvconform.engines.replies import Reply
from kvconform.errors import InputError, Unsupported
from kvconform.layout import Layout, full_attention
from kvconform.models.profiles import Profile
from kvconform.support import limits
from kvconform.support.documents import Amount, Document

COMPLETIONS = "/v1/completions"
PATHS = {
    "completions": COMPLETIONS,
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}
WEIGHTLESS_ALIAS = "kvconform-weightless"
"""A second model name, by which a weightless server is known even when it is reached by URL."""


class _Details(Struct):
    cached_tokens: Amount | None = None


class _Usage(Struct):
    prompt_tokens: Amount
    completion_tokens: Amount
    prompt_tokens_details: _Details | None = None


class _Completion(Struct):
    usage: _Usage
    prompt_token_ids: list[int] | None = None


class _MessageUsage(Struct):
    input_tokens: Amount
    output_tokens: Amount
    cache_read_input_tokens: Amount | None = None
    cache_creation_input_tokens: Amount | None = None


class _Message(Struct):
    usage: _MessageUsage


class _ResponseUsage(Struct):
    input_tokens: Amount
    output_tokens: Amount
    input_tokens_details: _Details


class _Response(Struct):
    usage: _ResponseUsage


class ModelCard(Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    data: list[ModelCard]


class VersionResponse(Struct):
    version: str


class TokenizeResponse(Struct):
    tokens: list[int]


def reply_in(client: HttpClient, answer: Document, tier: Connector | None, path: str = COMPLETIONS) -> Reply:
    completion = client.shaped(path, answer, _Completion)
    usage = completion.usage
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    by_tier = tier.hits_in(answer) if tier else None
    return Reply(usage.prompt_tokens, usage.completion_tokens, cached, by_tier, completion.prompt_token_ids)


def message_reply_in(client: HttpClient, answer: Document, tier: Connector | None) -> Reply:
    """Its input_tokens leave out those that were read from the cache, or written to it."""
    usage = client.shaped(PATHS["messages"], answer, _Message).usage
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    by_tier = tier.hits_in(answer) if tier else None
    return Reply(usage.input_tokens + (read or 0) + (written or 0), usage.output_tokens, read, by_tier)


def response_reply_in(client: HttpClient, answer: Document, tier: Connector | None) -> Reply:
    usage = client.shaped(PATHS["responses"], answer, _Response).usage
    by_tier = tier.hits_in(answer) if tier else None
    return Reply(usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens, by_tier)


def served_models(client: HttpClient) -> list[ModelCard]:
    return client.json("/v1/models", _Models).data


def served_model(client: HttpClient, profile: Profile, wanted: str | None = None) -> ModelCard:
    models = {model.id: model for model in served_models(client)}
    names = [wanted] if wanted else [profile.tokenizer, profile.name]
    # Aliases of one model share a root, and then any of them will do.
    if not wanted and len({model.root or name for name, model in models.items()}) == 1:
        names += models
    name = next((name for name in names if name in models), None)
    if name is None:
        raise InputError(
            f"the server has the models {', '.join(models)}. Name {profile.name}'s with --vllm-model."
        )
    return models[name]


def cache_labels(client: HttpClient) -> list[dict[str, str]]:
    """One set for each data-parallel rank."""
    return [config.labels for config in client.metrics().named("vllm:cache_config_info")]


def stated_layout(ranks: list[dict[str, str]], model: ModelCard) -> Layout:
    """As far as the metrics tell. They have no groups, and their block size may not be that of a hit."""
    if len({labels.get("engine") for labels in ranks}) < len(ranks):
        raise Unsupported("the metrics are those of several servers. Point --vllm-url at one.")
    try:
        labels = ranks[0]
        # Each rank states the blocks of all.
        block_size, num_blocks = int(labels["block_size"]), int(labels["num_gpu_blocks"]) // len(ranks)
        caching = {"True": True, "False": False}[labels["enable_prefix_caching"]]
        is_usable = (
            0 < block_size <= limits.BLOCK_TOKENS and num_blocks > 1 and (model.max_model_len or 0) > 1
        )
    except (LookupError, ValueError):
        is_usable = False
    if not is_usable:
        raise Unsupported(
            "the server does not give its geometry in vllm:cache_config_info and /v1/models. "
            "Expose /metrics, and start it without --disable-log-stats."
        )
    return Layout(
        groups=full_attention(block_size),
        block_size=block_size,
        num_blocks=num_blocks,
        prefix_caching=caching,
        max_model_len=model.max_model_len,
        ranks=len(ranks),
    )
