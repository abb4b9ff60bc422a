"""A running vLLM, whoever started it, as a `Target`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvconform.cases.live import DIRECTIONS
from kvconform.errors import Unsupported
from kvconform.estimates.layout import Layout
from kvconform.support.documents import Document, Scalar, compact_json, read_json
from kvconform.support.waiting import wait_until
from kvconform.targets.http import Answer, Client
from kvconform.targets.metrics import Metrics
from kvconform.targets.needs import lacking
from kvconform.targets.observation import Reply, Timed
from kvconform.targets.target import Capability, Tier
from kvconform.targets.vllm import api, streams

_BUSY_FOR_S = 5
_COUNTED_WITHIN_S = 3
_TOKENIZED_AT_ONCE = 3
_RESET = "/reset_prefix_cache"


@dataclass(frozen=True, repr=False, kw_only=True)
class VllmServer:
    version: str
    client: Client
    model: str
    layout: Layout
    weightless: bool
    is_ours: bool = False
    granted: frozenset[Capability] = frozenset()
    """The capabilities that neither the layout nor a tier decides."""
    tiers: Sequence[Tier] = ()
    log: Path | None = None
    flags: Sequence[str] = ()
    settings: Mapping[str, Scalar] = field(default_factory=dict)
    notes: Sequence[str] = ()
    start_anew: Callable[[], None] | None = None
    playback: Path | None = None
    """The folder in which its worker takes a reply to play back, and leaves the prompt that it got."""

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return " with ".join([f"vLLM {self.version}", *(tier.name for tier in self.tiers)])

    @property
    def capabilities(self) -> frozenset[Capability]:
        has = {
            Capability.PREFIX_CACHING: self.layout.prefix_caching,
            Capability.RESTART: self.start_anew,
            Capability.PLAYBACK: self.playback and not self.tiers,
        }
        return self.granted.union(filter(has.get, has), *(tier.capabilities for tier in self.tiers))

    def _request(self, body: Document, salt: str) -> Document:
        for_tiers = {name: value for tier in self.tiers for name, value in tier.request_fields.items()}
        return body | for_tiers | {"model": self.model, "cache_salt": salt, "stream": False}

    def _reply(self, answer: Answer) -> Reply:
        return api.reply_in(self.client, self.client.parsed(api.COMPLETIONS, answer, Document), self.tiers)

    def complete(self, body: Document, salt: str, request_id: str | None = None) -> Reply:
        request = self._request(body, salt)
        if not (directions := request.pop(DIRECTIONS, None)):
            return self._reply(self.client.call(api.COMPLETIONS, request, request_id))
        if self.playback:
            reply_ids = directions["reply"] if Capability.PLAYBACK in self.capabilities else []
            (self.playback / "reply.json").write_text(compact_json(reply_ids))
        if directions["api"] == "messages":
            reply = self._message(request, request_id)
        else:
            path, asks = api.PATHS[directions["api"]], {"return_token_ids": directions["api"] == "chat"}
            reply = api.reply_in(
                self.client, self.client.json(path, Document, request | asks, request_id), self.tiers, path
            )
        return replace(reply, prompt_ids=read_json(self.playback / "prompt.json")) if self.playback else reply

    def _message(self, request: Document, request_id: str | None) -> Reply:
        """Older releases report no hit in this API. Then the counters tell, if nothing else moved them."""
        before, path = self.metrics(), api.PATHS["messages"]
        answer = self.client.call(path, request, request_id)
        if answer.status == 404:
            raise Unsupported(f"the server has no {path}. Give the case api: chat.")
        if answer.status == 400 and any(message["role"] == "system" for message in request["messages"]):
            raise Unsupported(
                f"the server refuses later system messages over {path}. Give the case api: chat."
            )
        reply = api.message_reply_in(self.client, self.client.parsed(path, answer, Document), self.tiers)
        if reply.cached_tokens is not None:
            return reply
        wait_until(lambda: self.metrics().since(before).get("finished", 1) > 0, _COUNTED_WITHIN_S, 0.01)
        grown = self.metrics().since(before)
        is_alone = grown.get("finished") == 1 and "hits" in grown
        return (
            replace(reply, cached_tokens=grown["hits"] + grown.get("external_hits", 0)) if is_alone else reply
        )

    def answer_to(self, body: Document, salt: str) -> Reply | int:
        answer = self.client.call(api.COMPLETIONS, self._request(body, salt))
        return self._reply(answer) if answer.status == 200 else answer.status

    def replay(
        self, bodies: Sequence[Document], salt: str, due_s: Sequence[float], ids: Sequence[str], at_once: int
    ) -> list[Timed]:
        return streams.replay(
            self.client, [self._request(body, salt) for body in bodies], due_s, ids, at_once
        )

    def tokenize(self, prompts: Sequence[tuple[str, bool]]) -> Iterator[list[int]]:
        with ThreadPoolExecutor(_TOKENIZED_AT_ONCE) as threads:
            yield from threads.map(lambda prompt: self._tokenize(*prompt), prompts)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": add_special_tokens}
        if (answer := self.client.call("/tokenize", body)).status == 404:
            raise lacking(self, "/tokenize is not there", "Let it through any proxy in front of vLLM.")
        return self.client.parsed("/tokenize", answer, api.Tokenized).tokens

    def metrics(self) -> Metrics:
        """Its own only: the page can repeat some of its connector's."""
        return self.client.metrics().starting_with("vllm:")

    def reset(self) -> str:
        answers: list[Answer] = []

        def is_taken() -> bool:
            answers.append(self.client.call(_RESET, {}))
            return not re.search(r'"success"\s*:\s*false', answers[-1].text)

        if not wait_until(is_taken, _BUSY_FOR_S, 0.5):
            raise lacking(self, "requests hold blocks, so the server refuses a reset", "Run when it is idle.")
        status, text = answers[-1].status, "".join(answers[-1].text.split())
        if status == 404:
            raise lacking(self, f"{_RESET} is not there", "Start vLLM with VLLM_SERVER_DEV_MODE=1.")
        if status != 200:
            raise self.client.refusal(_RESET, answers[-1])
        # Never the server's own words, which could hold anything.
        return f"200, {text or 'empty'}" if text in ("", '{"success":true}') else "200, another text"

    def restart(self) -> None:
        assert self.start_anew
        self.start_anew()
