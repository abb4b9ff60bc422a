"""A running vLLM, whoever started it, as a `Target`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from kvconform.estimates.layout import Layout
from kvconform.support.documents import Document, Scalar
from kvconform.support.waiting import wait_until
from kvconform.targets.http import Answer, Client
from kvconform.targets.metrics import Metrics
from kvconform.targets.needs import lacking
from kvconform.targets.observation import Reply, Timed
from kvconform.targets.target import Capability, Tier
from kvconform.targets.vllm import api, streams

_BUSY_FOR_S = 5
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

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return " with ".join([f"vLLM {self.version}", *(tier.name for tier in self.tiers)])

    @property
    def capabilities(self) -> frozenset[Capability]:
        has = {Capability.PREFIX_CACHING: self.layout.prefix_caching, Capability.RESTART: self.start_anew}
        return self.granted.union(filter(has.get, has), *(tier.capabilities for tier in self.tiers))

    def _request(self, body: Document, salt: str) -> Document:
        for_tiers = {name: value for tier in self.tiers for name, value in tier.request_fields.items()}
        return body | for_tiers | {"model": self.model, "cache_salt": salt, "stream": False}

    def _reply(self, answer: Answer) -> Reply:
        return api.reply_in(self.client, self.client.parsed(api.COMPLETIONS, answer, Document), self.tiers)

    def complete(self, body: Document, salt: str, request_id: str | None = None) -> Reply:
        return self._reply(self.client.call(api.COMPLETIONS, self._request(body, salt), request_id))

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
