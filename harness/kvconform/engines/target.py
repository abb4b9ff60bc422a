"""The system under test as the checks see it: a running vLLM, started by kvconform or by the user."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from kvconform.cases.request_bodies import SEND_OPTIONS_KEY, send_options_in, with_tool_choice_none
from kvconform.cases.transfer_params import FIELD
from kvconform.clients.http import HttpClient, HttpResponse
from kvconform.clients.metrics import Metrics
from kvconform.connectors.base import Connector, HitsBySource
from kvconform.deployments.deployment import Deployment
from kvconform.engines.events.stream import EventStream
from kvconform.engines.replies import Reply, TimedReply
from kvconform.engines.vllm import api, streams
from kvconform.engines.vllm.adapters import load_adapter, loaded_adapter
from kvconform.engines.vllm.streams import OutgoingRequest
from kvconform.errors import HarnessFailure, SetupFailure, Unsupported
from kvconform.layout import Layout
from kvconform.support.documents import Document, Scalar
from kvconform.support.waiting import wait_until
from kvconform.traces.readers.entries import CacheScope
from kvconform.weightless import protocol
from kvconform.weightless.protocol import Hook

_BUSY_FOR_S = 5
_COUNTED_WITHIN_S = 3
_TOKENIZE_THREADS = 3
_RESET = "/reset_prefix_cache"
_DEV_MODE_FIX = (
    "VLLM_SERVER_DEV_MODE=1 adds it, but also lets anyone call its workers' methods without the API key. "
    "Set it only on a server that no one else can reach."
)


_LET_KVCONFORM_START_IT = (
    "Let kvconform start the same release: give --vllm, and --lmcache if the server uses LMCache."
)


class Capability(Enum):
    """Something that a check may need from a target. Each value is the reason for a skip, and its fix."""

    PREFIX_CACHING = "prefix caching is off", "Start vLLM with --enable-prefix-caching."
    RESET = "a reset would empty the cache for everyone", "Give --allow-reset if that is acceptable."
    RESTART = "kvconform cannot restart a server that it did not start", _LET_KVCONFORM_START_IT
    DEFAULT_BLOCK_SIZE = "a flag may have overridden the default block size", _LET_KVCONFORM_START_IT
    PLAYBACK = "the server cannot be made to generate the logged replies", _LET_KVCONFORM_START_IT
    CONNECTOR_COUNTERS = (
        "kvconform cannot read LMCache's counters",
        "Give its HTTP address with --lmcache-url.",
    )
    EVENTS = "kvconform cannot receive the server's KV events", _LET_KVCONFORM_START_IT
    ADAPTERS = "the server cannot load kvconform's LoRA adapters", _LET_KVCONFORM_START_IT
    LOOKUP_LOG = "kvconform cannot read LMCache's lookup log", _LET_KVCONFORM_START_IT


@dataclass(frozen=True, repr=False, kw_only=True)
class Target:
    """A running vLLM server that the checks send requests to, with what kvconform knows about it."""

    version: str
    client: HttpClient
    model: str
    layout: Layout
    weightless: bool
    started_by_kvconform: bool = False
    """True if kvconform started the server. It then has no other traffic, and must support every check."""
    granted: frozenset[Capability] = frozenset()
    """The capabilities that do not follow from the layout, the KV connector or another field."""
    connector: Connector | None = None
    started_as: Deployment | None = None
    """The deployment that kvconform started the server with, including every flag."""
    log: Path | None = None
    flags: Sequence[str] = ()
    """The user's flags that the server runs with. `flags`, `settings` and `notes` hold no path or secret."""
    settings: Mapping[str, Scalar] = field(default_factory=dict)
    notes: Sequence[str] = ()
    hooks: Sequence[Hook] = ()
    shadow_kv_unsupported: str | None = None
    """A feature of the server's worker that the shadow KV does not support, if there is one."""
    restart_engine: Callable[[], None] | None = None
    playback: Path | None = None
    """The folder in which the worker finds a reply to play back, and writes the prompt that it received."""
    adapters: Path | None = None
    """A folder from which the server can load LoRA adapters while it runs."""
    events: EventStream | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"vLLM {self.version}" + (f" with {self.connector.name}" if self.connector else "")

    @property
    def capabilities(self) -> frozenset[Capability]:
        presence = {
            Capability.PREFIX_CACHING: self.layout.prefix_caching,
            Capability.RESTART: self.restart_engine,
            Capability.PLAYBACK: self.playback and not self.connector,
            Capability.ADAPTERS: self.adapters,
            Capability.EVENTS: self.events,
            Capability.CONNECTOR_COUNTERS: self.connector and self.connector.client,
            Capability.LOOKUP_LOG: self.connector and self.connector.lookup_logs,
        }
        return self.granted.union(capability for capability, is_present in presence.items() if is_present)

    def _build_request(
        self, body: Document, salt: str | None, request_id: str | None = None
    ) -> OutgoingRequest:
        """Turn a case's request body into the body and the headers to send to this server."""
        directions = send_options_in(body)
        fields = {key: body[key] for key in body if key != SEND_OPTIONS_KEY}
        model = directions.adapter or self.model
        request_salt = fields.pop("cache_salt", "")
        if scope := directions.scope:
            if scope.weights and self.adapters:
                model, scope = self._adapter_for(scope.weights), CacheScope(0, scope.salt)
            request_salt = scope.salt_name
        fields |= {"model": model, "stream": False}
        if fields.get("tools") and self.started_as and not self.started_as.rendering.excludes_unwanted_tools:
            fields = with_tool_choice_none(fields, directions.api)
        salt = f"{salt or ''}{request_salt}"
        if self.started_by_kvconform and self.layout.speculation:
            # Older releases refuse min_tokens with speculative decoding, and ignore_eos is enough.
            fields.pop("min_tokens", None)
        headers = {"X-Request-Id": request_id} if request_id else {}
        if self.layout.ranks > 1 and directions.rank is not None:
            headers["X-data-parallel-rank"] = str(directions.rank)
        return OutgoingRequest(fields | ({"cache_salt": salt} if salt else {}), headers)

    def _adapter_for(self, weights: int) -> str:
        """Return the name of a loaded LoRA adapter that stands in for another model or adapter in a log."""
        assert self.adapters
        name = f"logged-{weights}"
        if name not in (model.id for model in api.served_models(self.client)):
            load_adapter(self.client, name, self.adapters / name)
        return name

    def _with_connector_fields(self, body: Document) -> Document:
        """Return the body with the `kv_transfer_params` that make the KV connector report its hits.

        Streamed requests must not have them: LMCache crashes the engine if such a request is aborted before
        its lookup.
        """
        params = {**body.get(FIELD, {}), **(self.connector.transfer_params if self.connector else {})}
        return body | {FIELD: params} if params else body

    @property
    def has_in_process_connector(self) -> bool:
        """True if the KV connector runs in the engine's process, without a separate server."""
        return self.connector is not None and not self.connector.has_own_server

    def complete(self, body: Document, salt: str | None, request_id: str | None = None) -> Reply:
        """Send one request under `salt`, to the API that its body names, and wait for the reply."""
        directions = send_options_in(body)
        request = self._build_request(body, salt, request_id)
        playback = self.playback if directions.reply is not None else None
        if playback:
            reply_ids = directions.reply if Capability.PLAYBACK in self.capabilities else []
            protocol.write(playback / protocol.REPLY_FILE, reply_ids)
        # The counters are needed because older releases report no hit over /v1/messages, and no release
        # reports the share of a hit that an in-process connector supplied.
        before = self.metrics() if directions.api == "messages" or self.has_in_process_connector else None
        reply = self._send(directions.api, request)
        if before and (reply.cached_tokens is None or self.has_in_process_connector):
            reply = self._with_counted_hits(reply, before)
        if playback:
            return replace(reply, prompt_ids=protocol.read(playback / protocol.PROMPT_FILE, list[int]))
        return reply

    def _send(self, api_name: str, request: OutgoingRequest) -> Reply:
        if api_name == "messages":
            return self._send_to_messages_api(request)
        if api_name == "responses":
            return self._send_to_responses_api(request)
        path = api.PATHS[api_name]
        is_text = api_name == "chat" or isinstance(request.body["prompt"], str)
        extra_fields = {"return_token_ids": True} if is_text else {}
        response = self._post(api_name, request.body | extra_fields, request)
        return api.parse_completion(
            self.client, self.client.parse_json(path, response, Document), self.connector, path
        )

    def _post(self, api_name: str, body: Document, request: OutgoingRequest) -> HttpResponse:
        """Post a request. If the server has no tool parser, post it again with tool calls turned off."""
        path = api.PATHS[api_name]
        body = self._with_connector_fields(body)
        response = self.client.call(path, body, request.headers)
        if response.status == 400 and "--enable-auto-tool-choice" in response.text:
            return self.client.call(path, with_tool_choice_none(body, api_name), request.headers)
        return response

    def _send_to_responses_api(self, request: OutgoingRequest) -> Reply:
        body = request.body | {"store": False}
        body["max_output_tokens"] = body.pop("max_tokens")
        answer = self.client.parse_json(
            api.PATHS["responses"], self._post("responses", body, request), Document
        )
        return api.parse_response(self.client, answer, self.connector)

    def _send_to_messages_api(self, request: OutgoingRequest) -> Reply:
        path = api.PATHS["messages"]
        response = self._post("messages", request.body, request)
        if response.status == 404:
            raise Unsupported(f"the server has no {path}. Set `api: chat` in the case.")
        if response.status == 400 and any(
            message["role"] == "system" for message in request.body["messages"]
        ):
            raise Unsupported(
                f"the server refuses later system messages over {path}. Set `api: chat` in the case."
            )
        return api.parse_message(
            self.client, self.client.parse_json(path, response, Document), self.connector
        )

    def _with_counted_hits(self, reply: Reply, before: Metrics) -> Reply:
        """Add the hits that the counters show to a reply, if no other request finished meanwhile."""
        grown: dict[str, int] = {}

        def is_counted() -> bool:
            grown.update(self.metrics().since(before))
            return grown.get("finished", 1) > 0

        wait_until(is_counted, _COUNTED_WITHIN_S, 0.01)
        if grown.get("finished") != 1 or "hits" not in grown:
            return reply
        counted = HitsBySource(grown["hits"], grown["hits"] + grown.get("external_hits", 0))
        return replace(
            reply,
            cached_tokens=counted.external if reply.cached_tokens is None else reply.cached_tokens,
            hits_by_source=counted if self.has_in_process_connector else reply.hits_by_source,
        )

    def try_complete(self, body: Document, salt: str) -> Reply | int:
        """Send a completion request, and return its reply, or the HTTP status if it is refused."""
        request = self._build_request(body, salt)
        response = self.client.call(api.COMPLETIONS, request.body, request.headers)
        if response.status != 200:
            return response.status
        return api.parse_completion(
            self.client, self.client.parse_json(api.COMPLETIONS, response, Document), self.connector
        )

    def replay(
        self, bodies: Sequence[Document], salt: str, due_s: Sequence[float], ids: Sequence[str], at_once: int
    ) -> list[TimedReply]:
        """Stream each request at its time in `due_s`, with at most `at_once` in flight."""
        requests = [self._build_request(body, salt, name) for body, name in zip(bodies, ids, strict=True)]
        return streams.replay(self.client, requests, due_s, at_once)

    def abort(self, bodies: Sequence[Document], salt: str, after_tokens: int) -> None:
        """Send all requests at once, and then abort them.

        Those still waiting are aborted once `after_tokens` tokens have arrived in all, and the rest after
        twice as many.
        """
        # "paced" in a request's id tells a weightless server to take as long over it as a GPU would.
        requests = [
            self._build_request(body, salt, f"{salt}paced{index}") for index, body in enumerate(bodies)
        ]
        streams.abort(self.client, requests, after_tokens)

    def adapter(self, name: str, weights: str) -> AbstractContextManager[None]:
        """Return a context in which a LoRA adapter is loaded. Equal `weights` mean the same adapter files."""
        assert self.adapters
        return loaded_adapter(self.client, name, self.adapters / weights)

    def tokenize(self, prompts: Sequence[tuple[str, bool]]) -> Iterator[list[int]]:
        """Yield the server's tokens for each prompt, which is a pair of its text and `add_special_tokens`."""
        with ThreadPoolExecutor(_TOKENIZE_THREADS) as threads:
            yield from threads.map(lambda prompt: self._tokenize(*prompt), prompts)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": add_special_tokens}
        if (response := self.client.call("/tokenize", body)).status == 404:
            raise missing_interface_error(
                self, "the server has no /tokenize", "Let it through any proxy in front of vLLM."
            )
        return self.client.parse_json("/tokenize", response, api.TokenizeResponse).tokens

    def metrics(self) -> Metrics:
        """Return vLLM's metrics, without any of the KV connector's that the same page repeats."""
        return self.client.metrics().starting_with("vllm:")

    def reset(self, with_tiers: bool = False) -> str:
        """Reset vLLM's prefix cache, and its KV connector's too if asked.

        Return a description of the reply.
        """
        responses: list[HttpResponse] = []
        path = f"{_RESET}?reset_external=true" if with_tiers else _RESET

        def is_accepted() -> bool:
            responses.append(self.client.call(path, {}))
            return not re.search(r'"success"\s*:\s*false', responses[-1].text)

        if not wait_until(is_accepted, _BUSY_FOR_S, 0.5):
            raise missing_feature_error(
                self, "requests hold blocks, so the server refuses a reset", "Run when it is idle."
            )
        status, text = responses[-1].status, "".join(responses[-1].text.split())
        if status == 404:
            raise missing_interface_error(self, f"the server has no {_RESET}", _DEV_MODE_FIX)
        if status != 200:
            raise self.client.status_error(_RESET, responses[-1])
        # The description is stored, so it quotes only known replies. Any other could hold private text.
        return f"200, {text or 'empty'}" if text in ("", '{"success":true}') else "200, another text"

    def restart(self) -> None:
        """Restart the engine. A KV connector's separate server keeps running."""
        assert self.restart_engine
        self.restart_engine()


def missing_feature_error(target: Target, reason: str, fix: str) -> Exception:
    """Return the error for a target that lacks something that a check needs.

    For the user's server that is a skip. A server that kvconform started was given all it needs, so there it
    is a failure.
    """
    if target.started_by_kvconform:
        return SetupFailure(f"{target.name}: {reason}")
    return Unsupported(f"{reason}. {fix}")


def missing_interface_error(target: Target, reason: str, fix: str) -> Exception:
    """Return the error for a target that lacks an interface that only kvconform needs.

    A release that moves such an interface breaks no rule, so on a server that kvconform started, kvconform
    takes the blame. For the user's server it is a skip.
    """
    if target.started_by_kvconform:
        return HarnessFailure(f"on {target.name}, {reason}")
    return Unsupported(f"{reason}. {fix}")
