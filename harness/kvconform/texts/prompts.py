"""From a request's text to its tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from kvconform.models.templates import chat_template
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.support.batches import batches
from kvconform.support.documents import Document
from kvconform.texts import anthropic
from kvconform.texts.encoding import PieceEncoder
from kvconform.texts.rendering import Renderer
from kvconform.traces.readers.entries import Api, Entry, Text
from kvconform.traces.readers.values import BadRow

_BATCH_CHARACTERS = 8_000_000
_BATCH_REQUESTS = 4096


@dataclass(frozen=True, slots=True)
class Prompted(Text):
    """A request in the API that it will be sent to, with the text that the server will make of it."""

    chat: Document | None = field(default=None, repr=False)
    """Its body for /v1/chat/completions, unless it is a completion."""
    prompt: str | list[int] = field(default="", repr=False)
    reply_text: str = field(default="", repr=False)
    adds_special_tokens: bool = False


@dataclass(frozen=True)
class Encoded:
    entry: Entry
    text: Prompted
    prompt: Tokens = field(repr=False)
    reply: Tokens = field(repr=False)


@dataclass(frozen=True)
class Prompter:
    find_tokenizer: Callable[[], Tokenizer]
    """Called only if the source holds text."""
    template: Path | None = None
    template_kwargs: Document = field(default_factory=dict)
    api: Api = "completions"
    """Chat requests are converted to this. For "completions" they stay as they are."""
    server_adds_bos: bool = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.find_tokenizer()

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(chat_template(self.tokenizer, self.template), self.template_kwargs)

    def prompted(self, entry: Entry) -> Entry:
        assert entry.text
        try:
            text = self._prompted(entry.text)
            "".join(part for part in (text.prompt, text.reply_text) if isinstance(part, str)).encode()
        except UnicodeEncodeError:
            raise BadRow("its text holds half of a surrogate pair, which no tokenizer takes") from None
        except (KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
            missing = f": {error.args[0]} is missing" if isinstance(error, KeyError) else ""
            raise BadRow(f"a message or a tool is not in the shape of its API{missing}") from None
        if not text.prompt:
            raise BadRow("its prompt is empty")
        return replace(entry, text=text)

    def _prompted(self, text: Text) -> Prompted:
        if text.api == "completions":
            if self.api != "completions":
                raise BadRow(f"it has a prompt and no messages, so it cannot be sent with api: {self.api}")
            adds = bool(text.body.get("add_special_tokens", self.server_adds_bos))
            return Prompted(text.api, text.body, None, None, text.body["prompt"], str(text.reply or ""), adds)
        renderer, reply = self.renderer, text.reply if isinstance(text.reply, dict) else None
        if reply and text.api == "messages":
            (reply,) = anthropic.as_chat_messages(reply | {"role": "assistant"})
        if self.api == "messages" != text.api:
            text = Text("messages", anthropic.as_messages(text.body))
        chat = renderer.chat_body(text)
        text = Text("chat", chat) if self.api == "chat" else text
        adds = bool(chat.get("add_special_tokens"))
        return Prompted(
            text.api,
            text.body,
            None,
            chat,
            renderer.prompt(chat),
            renderer.reply(reply) if reply else "",
            adds,
        )

    @cached_property
    def _encoder(self) -> PieceEncoder:
        return PieceEncoder(self.tokenizer)

    def encoded(self, entries: Iterable[Entry]) -> Iterator[Encoded]:
        def with_text(entry: Entry) -> tuple[Entry, Prompted]:
            assert isinstance(entry.text, Prompted)
            return entry, entry.text

        pairs = map(with_text, entries)
        for batch in batches(pairs, lambda pair: len(pair[1].prompt), _BATCH_CHARACTERS, _BATCH_REQUESTS):
            yield from self._encoded(batch)

    def _encoded(self, batch: list[tuple[Entry, Prompted]]) -> Iterator[Encoded]:
        texts = [
            one
            for _, text in batch
            for one in (text.prompt if isinstance(text.prompt, str) else "", text.reply_text)
        ]
        tokens = self._encoder.encode(texts)
        for (entry, text), prompt, reply in zip(batch, tokens[::2], tokens[1::2], strict=True):
            if not isinstance(text.prompt, str):
                prompt = np.array(text.prompt, dtype=np.int32)
            elif text.adds_special_tokens:
                prompt = self.tokenizer.with_added_tokens(prompt)
            yield Encoded(entry, text, prompt, reply)
