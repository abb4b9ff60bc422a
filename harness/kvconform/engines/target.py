"""The system under test, as the checks see it: a running vLLM, whoever started it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from kvconform.cases.request_bodies import DIRECTIONS, directions_in, with_no_tool_wanted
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
_TOKENIZED_AT_ONCE = 3
_RESET = "/reset_prefix_cache"
_DEVELOPMENT_MODE = (
    "VLLM_SERVER_DEV_MODE=1 adds it, but also lets anyone call its workers' methods without the API key. "
    "Set it only on a server that no one else can reach."
)


_START_IT_OURSELVES = "Gate the same release with --vllm, and --lmcache if it has one."


class Capability(Enum):
    """What a check may need of a target. Each value says what it means to lack it, and gives the fix."""

    PREFIX_CACHING = "prefix caching is off", "Start vLLM with --enable-prefix-caching."
    RESET = "a reset would empty the cache for everyone", "Give --allow-reset if that is acceptable."
    RESTART = "the server is not ours to restart", _START_IT_OURSELVES
    DEFAULT_BLOCK_SIZE = "a flag may have set the block size", _START_IT_OURSELVES
    PLAYBACK = "its model writes replies of its own", _START_IT_OURSELVES
    TIER_COUNTERS = "LMCache's counters are out of reach", "Give its HTTP address with --lmcache-url."
    EVENTS = "its KV events are out of reach", _START_IT_OURSELVES
    ADAPTERS = "it cannot load kvconform's adapters", _START_IT_OURSELVES
    LOOKUP_LOG = "LMCache's lookup log is out of reach", _START_IT_OURSELVES


@dataclass(frozen=True, repr=False, kw_only=True)
class Target:
    version: str
    client: HttpClient
    model: str
    layout: Layout
    weightless: bool
    is_ours: bool = False
    """We started it, so nothing else uses it, and it must be able to do all that the checks ask."""
    granted: frozenset[Capability] = frozenset()
    """The capabilities that neither the layout nor a tier decides."""
    tier: Connector | None = None
    started_as: Deployment | None = None
    """With every flag that it was given."""
    log: Path | None = None
    flags: Sequence[str] = ()
    """The user's flags that it runs with. These three hold no path or secret."""
    settings: Mapping[str, Scalar] = field(default_factory=dict)
    notes: Sequence[str] = ()
    hooks: Sequence[Hook] = ()
    unfollowed: str | None = None
    """What its worker has that the shadow KV does not follow."""
    start_anew: Callable[[], None] | None = None
    playback: Path | None = None
    """The folder in which its worker takes a reply to play back, and leaves the prompt that it got."""
    adapters: Path | None = None
    """A folder from which it loads adapters while it runs."""
    events: EventStream | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"vLLM {self.version}" + (f" with {self.tier.name}" if self.tier else "")

    @property
    def capabilities(self) -> frozenset[Capability]:
        has = {
            Capability.PREFIX_CACHING: self.layout.prefix_caching,
            Capability.RESTART: self.start_anew,
            Capability.PLAYBACK: self.playback and not self.tier,
            Capability.ADAPTERS: self.adapters,
            Capability.EVENTS: self.events,
            Capability.TIER_COUNTERS: self.tier and self.tier.client,
            Capability.LOOKUP_LOG: self.tier and self.tier.lookup_logs,
        }
        return self.granted.union(filter(has.get, has))

    def _outgoing(self, body: Document, salt: str | None, request_id: str | None = None) -> OutgoingRequest:
        directions, fields = directions_in(body), {key: body[key] for key in body if key != DIRECTIONS}
        model, own_salt = directions.adapter or self.model, fields.pop("cache_salt", "")
        if scope := directions.scope:
            if scope.weights and self.adapters:
                model, scope = self._adapter_for(scope.weights), CacheScope(0, scope.salt)
            own_salt = scope.salt_name
        fields |= {"model": model, "stream": False}
        if fields.get("tools") and self.started_as and not self.started_as.rendering.excludes_unwanted_tools:
            fields = with_no_tool_wanted(fields, directions.api)
        salt = f"{salt or ''}{own_salt}"
        if self.is_ours and self.layout.speculation:
            fields.pop("min_tokens", None)  # older releases refuse it with drafts, and ignore_eos is enough
        headers = {"X-Request-Id": request_id} if request_id else {}
        if self.layout.ranks > 1 and directions.rank is not None:
            headers["X-data-parallel-rank"] = str(directions.rank)
        return OutgoingRequest(fields | ({"cache_salt": salt} if salt else {}), headers)

    def _adapter_for(self, weights: int) -> str:
        """In place of another of the log's models or adapters."""
        assert self.adapters
        name = f"logged-{weights}"
        if name not in (model.id for model in api.served_models(self.client)):
            load_adapter(self.client, name, self.adapters / name)
        return name

    @property
    def _for_its_tier(self) -> Document:
        """Not for a stream: LMCache crashes the engine if one with these is aborted before its lookup."""
        return dict(self.tier.request_fields) if self.tier else {}

    @property
    def has_a_tier_in_the_engine(self) -> bool:
        return self.tier is not None and not self.tier.has_own_server

    def complete(self, body: Document, salt: str | None, request_id: str | None = None) -> Reply:
        directions, request = directions_in(body), self._outgoing(body, salt, request_id)
        playback = self.playback if directions.reply is not None else None
        if playback:
            reply_ids = directions.reply if Capability.PLAYBACK in self.capabilities else []
            protocol.write(playback / protocol.REPLY_FILE, reply_ids)
        # Older releases report no hit over /v1/messages, and none says what a tier of its own gave.
        before = self.metrics() if directions.api == "messages" or self.has_a_tier_in_the_engine else None
        reply = self._reply(directions.api, request)
        if before and (reply.cached_tokens is None or self.has_a_tier_in_the_engine):
            reply = self._with_counted_hits(reply, before)
        if playback:
            return replace(reply, prompt_ids=protocol.read(playback / protocol.PROMPT_FILE, list[int]))
        return reply

    def _reply(self, kind: str, request: OutgoingRequest) -> Reply:
        if kind == "messages":
            return self._message(request)
        if kind == "responses":
            return self._response(request)
        path, asks = api.PATHS[kind], {"return_token_ids": True} if kind == "chat" else {}
        answer = self._post(kind, request.body | asks, request)
        return api.reply_in(self.client, self.client.parsed(path, answer, Document), self.tier, path)

    def _post(self, kind: str, body: Document, request: OutgoingRequest) -> HttpResponse:
        """A server without a parser for tools takes them only if none is wanted."""
        path, body = api.PATHS[kind], body | self._for_its_tier
        answer = self.client.call(path, body, request.headers)
        if answer.status == 400 and "--enable-auto-tool-choice" in answer.text:
            return self.client.call(path, with_no_tool_wanted(body, kind), request.headers)
        return answer

    def _response(self, request: OutgoingRequest) -> Reply:
        body = request.body | {"store": False}
        body["max_output_tokens"] = body.pop("max_tokens")
        answer = self.client.parsed(api.PATHS["responses"], self._post("responses", body, request), Document)
        return api.response_reply_in(self.client, answer, self.tier)

    def _message(self, request: OutgoingRequest) -> Reply:
        path = api.PATHS["messages"]
        answer = self._post("messages", request.body, request)
        if answer.status == 404:
            raise Unsupported(f"the server has no {path}. Give the case api: chat.")
        if answer.status == 400 and any(message["role"] == "system" for message in request.body["messages"]):
            raise Unsupported(
                f"the server refuses later system messages over {path}. Give the case api: chat."
            )
        return api.message_reply_in(self.client, self.client.parsed(path, answer, Document), self.tier)

    def _with_counted_hits(self, reply: Reply, before: Metrics) -> Reply:
        """The counters tell what the answer does not, if nothing else moved them."""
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
            by_tier=counted if self.has_a_tier_in_the_engine else reply.by_tier,
        )

    def answer_to(self, body: Document, salt: str) -> Reply | int:
        """The reply, or the status of a refusal."""
        request = self._outgoing(body, salt)
        answer = self.client.call(api.COMPLETIONS, request.body, request.headers)
        if answer.status != 200:
            return answer.status
        return api.reply_in(self.client, self.client.parsed(api.COMPLETIONS, answer, Document), self.tier)

    def replay(
        self, bodies: Sequence[Document], salt: str, due_s: Sequence[float], ids: Sequence[str], at_once: int
    ) -> list[TimedReply]:
        requests = [self._outgoing(body, salt, name) for body, name in zip(bodies, ids, strict=True)]
        return streams.replay(self.client, requests, due_s, at_once)

    def abort(self, bodies: Sequence[Document], salt: str, after_tokens: int) -> None:
        """Send all at once. After this many tokens hang up on those that wait, and later on the rest."""
        # By these ids, a weightless server knows to take a GPU's time over them.
        requests = [self._outgoing(body, salt, f"{salt}paced{index}") for index, body in enumerate(bodies)]
        streams.abort(self.client, requests, after_tokens)

    def adapter(self, name: str, weights: str) -> AbstractContextManager[None]:
        """Keeps an adapter loaded. Equal `weights` stand for the same files."""
        assert self.adapters
        return loaded_adapter(self.client, name, self.adapters / weights)

    def tokenize(self, prompts: Sequence[tuple[str, bool]]) -> Iterator[list[int]]:
        """Each text comes with its `add_special_tokens`."""
        with ThreadPoolExecutor(_TOKENIZED_AT_ONCE) as threads:
            yield from threads.map(lambda prompt: self._tokenize(*prompt), prompts)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": add_special_tokens}
        if (answer := self.client.call("/tokenize", body)).status == 404:
            raise out_of_reach(self, "/tokenize is not there", "Let it through any proxy in front of vLLM.")
        return self.client.parsed("/tokenize", answer, api.TokenizeResponse).tokens

    def metrics(self) -> Metrics:
        """Its own only: the page can repeat some of its connector's."""
        return self.client.metrics().starting_with("vllm:")

    def reset(self, with_tiers: bool = False) -> str:
        """Empty vLLM's own cache, and describe the reply."""
        answers: list[HttpResponse] = []
        path = f"{_RESET}?reset_external=true" if with_tiers else _RESET

        def is_taken() -> bool:
            answers.append(self.client.call(path, {}))
            return not re.search(r'"success"\s*:\s*false', answers[-1].text)

        if not wait_until(is_taken, _BUSY_FOR_S, 0.5):
            raise lacking(self, "requests hold blocks, so the server refuses a reset", "Run when it is idle.")
        status, text = answers[-1].status, "".join(answers[-1].text.split())
        if status == 404:
            raise out_of_reach(self, f"{_RESET} is not there", _DEVELOPMENT_MODE)
        if status != 200:
            raise self.client.refusal(_RESET, answers[-1])
        # Never the server's own words, which could hold anything.
        return f"200, {text or 'empty'}" if text in ("", '{"success":true}') else "200, another text"

    def restart(self) -> None:
        """Start the engine anew, in front of the same tier."""
        assert self.start_anew
        self.start_anew()


def lacking(target: Target, reason: str, fix: str) -> Exception:
    """A server of ours was started with all that it needs, so there this is a failure and not a skip."""
    return SetupFailure(f"{target.name}: {reason}") if target.is_ours else Unsupported(f"{reason}. {fix}")


def out_of_reach(target: Target, reason: str, fix: str) -> Exception:
    """For what only kvconform has use for. A release that moves it has broken no rule."""
    return (
        HarnessFailure(f"on {target.name}, {reason}") if target.is_ours else Unsupported(f"{reason}. {fix}")
    )
