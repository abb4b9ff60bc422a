"""The types of vLLM's HTTP responses, and the functions that parse them."""

from msgspec import Struct

from kvconform.clients.http import HttpClient
from kvconform.connectors.base import Connector
from kvconform.engines.replies import Reply, token_digest
from kvconform.errors import InputError, Unsupported
from kvconform.layout import Layout, full_attention_groups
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
"""A second served model name, which identifies a weightless server even when it is reached by URL."""


class _Details(Struct):
    """The details of a usage's prompt tokens."""

    cached_tokens: Amount | None = None


class _Usage(Struct):
    """The usage of a completion or a chat completion."""

    prompt_tokens: Amount
    completion_tokens: Amount
    prompt_tokens_details: _Details | None = None


class _Choice(Struct):
    """One choice of a response of /v1/completions."""

    prompt_token_ids: list[int] | None = None


class _Completion(Struct):
    """A response of /v1/completions or /v1/chat/completions."""

    usage: _Usage
    prompt_token_ids: list[int] | None = None
    choices: list[_Choice] = []


class _MessageUsage(Struct):
    """The usage that /v1/messages reports."""

    input_tokens: Amount
    output_tokens: Amount
    cache_read_input_tokens: Amount | None = None
    cache_creation_input_tokens: Amount | None = None


class _Message(Struct):
    """A response of /v1/messages."""

    usage: _MessageUsage


class _ResponseUsage(Struct):
    """The usage that /v1/responses reports."""

    input_tokens: Amount
    output_tokens: Amount
    input_tokens_details: _Details


class _Response(Struct):
    """A response of /v1/responses."""

    usage: _ResponseUsage


class ModelCard(Struct):
    """One model in the list of /v1/models."""

    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    """A response of /v1/models."""

    data: list[ModelCard]


class VersionResponse(Struct):
    """A response of /version."""

    version: str


class TokenizeResponse(Struct):
    """A response of /tokenize."""

    tokens: list[int]


def parse_completion(
    client: HttpClient, answer: Document, connector: Connector | None, path: str = COMPLETIONS
) -> Reply:
    """Parse a response of /v1/completions or /v1/chat/completions."""
    completion = client.convert(path, answer, _Completion)
    usage = completion.usage
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    hits_by_source = connector.hits_in(answer) if connector else None
    text_tokens = completion.choices[0].prompt_token_ids if completion.choices else None
    return Reply(
        usage.prompt_tokens,
        usage.completion_tokens,
        cached,
        hits_by_source,
        completion.prompt_token_ids,
        token_digest(text_tokens) if text_tokens else None,
    )


def parse_message(client: HttpClient, answer: Document, connector: Connector | None) -> Reply:
    """Parse a response of /v1/messages, whose input_tokens exclude cache reads and cache writes."""
    usage = client.convert(PATHS["messages"], answer, _Message).usage
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    hits_by_source = connector.hits_in(answer) if connector else None
    return Reply(usage.input_tokens + (read or 0) + (written or 0), usage.output_tokens, read, hits_by_source)


def parse_response(client: HttpClient, answer: Document, connector: Connector | None) -> Reply:
    """Parse a response of /v1/responses."""
    usage = client.convert(PATHS["responses"], answer, _Response).usage
    hits_by_source = connector.hits_in(answer) if connector else None
    return Reply(
        usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens, hits_by_source
    )


def served_models(client: HttpClient) -> list[ModelCard]:
    return client.json("/v1/models", _Models).data


def served_model(client: HttpClient, profile: Profile, wanted: str | None = None) -> ModelCard:
    """Return the served model that is named `wanted`, or else the one that matches the profile."""
    models = {model.id: model for model in served_models(client)}
    names = [wanted] if wanted else [profile.tokenizer, profile.name]
    # Aliases of one model share a root, and then any of them will do.
    if not wanted and len({model.root or name for name, model in models.items()}) == 1:
        names += models
    name = next((name for name in names if name in models), None)
    if name is None:
        raise InputError(
            f"the server has the models {', '.join(models)}. "
            f"Use --vllm-model to say which of them is {profile.name}."
        )
    return models[name]


def cache_labels(client: HttpClient) -> list[dict[str, str]]:
    """Return the labels of the metric vllm:cache_config_info, with one set for each data-parallel rank."""
    return [config.labels for config in client.metrics().named("vllm:cache_config_info")]


def layout_from_metrics(ranks: list[dict[str, str]], model: ModelCard) -> Layout:
    """Return the layout as far as the labels of vllm:cache_config_info give it.

    They name no KV cache groups, and their block size may differ from the unit in which hits come.
    """
    if len({labels.get("engine") for labels in ranks}) < len(ranks):
        raise Unsupported("/metrics has the metrics of several servers. Point --vllm-url at one.")
    try:
        labels = ranks[0]
        # Each rank reports the total number of blocks of all ranks.
        block_size, num_blocks = int(labels["block_size"]), int(labels["num_gpu_blocks"]) // len(ranks)
        caching = {"True": True, "False": False}[labels["enable_prefix_caching"]]
        is_usable = (
            0 < block_size <= limits.BLOCK_TOKENS and num_blocks > 1 and (model.max_model_len or 0) > 1
        )
    except (LookupError, ValueError):
        is_usable = False
    if not is_usable:
        raise Unsupported(
            "the server does not report its block size, number of blocks and max_model_len in "
            "vllm:cache_config_info and /v1/models. Expose /metrics, and start it without "
            "--disable-log-stats."
        )
    return Layout(
        groups=full_attention_groups(block_size),
        block_size=block_size,
        num_blocks=num_blocks,
        prefix_caching=caching,
        max_model_len=model.max_model_len,
        ranks=len(ranks),
    )
