"""From a request's text to its tokens."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import structs

from kvconform.models.templates import chat_template
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.support import limits
from kvconform.support.batches import batches
from kvconform.support.documents import Document
from kvconform.tokenization import anthropic, responses
from kvconform.tokenization.encoding import PieceEncoder
from kvconform.tokenization.images import Image, ImageSizes, around
from kvconform.tokenization.rendering import Renderer, RenderSettings
from kvconform.traces.readers import values
from kvconform.traces.readers.entries import Api, Entry, RequestText
from kvconform.traces.readers.logs.messages import WAY_FORWARD
from kvconform.traces.readers.logs.shapes import SHAPE_ERRORS
from kvconform.traces.readers.values import BadRow, IgnoredRow

_BATCH_CHARACTERS = 8_000_000
_BATCH_REQUESTS = 4096
_ONLY_OVER_CHAT = ("truncate_prompt_tokens", "documents", "continue_final_message", "add_special_tokens")
_CUT_BY_LITELLM = re.compile(r"\(litellm_truncated skipped \d+ chars")
# A parser changes the spacing of a call, and so its tokens, by about this much.
_SLACK_TOKENS, _SLACK_SHARE = 8, 0.2


@dataclass(frozen=True, slots=True)
class RenderedRequest(RequestText):
    """A request in the API that it will be sent to, with the text that the server will make of it."""

    chat: Document | None = field(default=None, repr=False)
    """Its body for /v1/chat/completions, unless it is a completion."""
    prompt: str | list[int] = field(default="", repr=False)
    reply_text: str = field(default="", repr=False)
    adds_special_tokens: bool = False
    images: tuple[Image, ...] = ()
    kept: slice | None = None
    """The tokens that are left, where it asks to be truncated."""


@dataclass(frozen=True)
class EncodedRequest:
    entry: Entry
    text: RenderedRequest
    prompt: Tokens = field(repr=False)
    """With stand-ins for its images."""
    reply: Tokens = field(repr=False)
    with_placeholders: Tokens = field(repr=False)
    """The prompt as a server that gets the images has it."""

    @property
    def as_a_completion(self) -> Document:
        if self.text.images or self.text.kept:
            return {"prompt": self.prompt.tolist(), "add_special_tokens": False}
        return {"prompt": self.text.prompt, "add_special_tokens": self.text.adds_special_tokens}


@dataclass(frozen=True)
class RequestEncoder:
    find_tokenizer: Callable[[], Tokenizer]
    """Called only if the source holds text."""
    template: Path | None = None
    settings: RenderSettings = field(default_factory=RenderSettings)
    api: Api = "completions"
    """Chat requests are converted to this. For "completions" they stay as they are."""
    server_adds_bos: bool = False
    longest: int | None = None
    """The server's length, where that is known."""
    image_sizes: ImageSizes = field(default_factory=ImageSizes)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.find_tokenizer()

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(chat_template(self.tokenizer, self.template), self.settings)

    def prompted(self, entry: Entry) -> Entry:
        assert entry.text
        try:
            text = self._within_limits(self._prompted(entry.text))
            "".join(part for part in (text.prompt, text.reply_text) if isinstance(part, str)).encode()
        except UnicodeEncodeError:
            raise BadRow("its text holds half of a surrogate pair, which no tokenizer takes") from None
        except SHAPE_ERRORS as error:
            missing = f": {error.args[0]} is missing" if isinstance(error, KeyError) else ""
            raise BadRow(
                f"a message or a tool is not in the shape of its API{missing}. {WAY_FORWARD}"
            ) from None
        if not text.prompt:
            raise BadRow("its prompt is empty")
        if isinstance(text.prompt, str) and _CUT_BY_LITELLM.search(text.prompt):
            raise BadRow(
                "LiteLLM has cut its prompt short. Give LiteLLM a larger MAX_STRING_LENGTH_PROMPT_IN_DB."
            )
        return structs.replace(entry, text=text)

    def _prompted(self, text: RequestText) -> RenderedRequest:
        if text.api == "completions":
            if self.api != "completions":
                raise BadRow(f"it has a prompt and no messages, so it cannot be sent with api: {self.api}")
            adds = bool(text.body.get("add_special_tokens", self.server_adds_bos))
            reply = text.reply.get("content") if isinstance(text.reply, dict) else text.reply
            return RenderedRequest(
                text.api,
                text.body,
                is_cut=text.is_cut,
                prompt=text.body["prompt"],
                reply_text=reply if isinstance(reply, str) else "",
                adds_special_tokens=adds,
                kept=self._kept(text.body),
            )
        turns = text.body.get("messages") or text.body.get("input")
        if isinstance(turns, list) and len(turns) > limits.MESSAGES:
            raise IgnoredRow(f"have over {limits.MESSAGES:,} messages, far past the model's length")
        sent = self._converted(text)
        chat = self.renderer.chat_body(sent)
        prompt, images = self.renderer.with_images(chat)
        return RenderedRequest(
            sent.api,
            sent.body,
            is_cut=text.is_cut,
            chat=chat,
            prompt=prompt,
            reply_text=self.renderer.reply(_as_a_message(text.reply)) if text.reply else "",
            adds_special_tokens=bool(chat.get("add_special_tokens")),
            images=tuple(images),
            kept=self._kept(chat),
        )

    def _converted(self, text: RequestText) -> RequestText:
        """No server of ours has stored an earlier response, so a request that names one goes as a chat."""
        if self.api in ("completions", text.api) and not text.earlier:
            return text
        chat = self.renderer.chat_body(text)
        if self.api in ("chat", "completions", text.api):
            return RequestText("chat", chat)
        if name := next(filter(chat.get, _ONLY_OVER_CHAT), None):
            raise BadRow(f"its {name} cannot be sent with api: {self.api}. Give the case api: chat.")
        return RequestText(
            self.api, anthropic.as_messages(chat) if self.api == "messages" else responses.as_responses(chat)
        )

    def _kept(self, body: Document) -> slice | None:
        if not values.has(body, "truncate_prompt_tokens"):
            return None
        most = values.count(body, "truncate_prompt_tokens", -1)
        if most < 0:  # all but one token of the server's length
            most = (self.longest or limits.PROMPT_TOKENS) - 1
        if not most:
            raise BadRow("its truncate_prompt_tokens leaves no prompt")
        return slice(most) if body.get("truncation_side") == "right" else slice(-most, None)

    def _within_limits(self, text: RenderedRequest) -> RenderedRequest:
        """Before any of it is tokenized."""
        most = limits.prompt_characters(self.longest)
        if len(text.reply_text) > most or _CUT_BY_LITELLM.search(text.reply_text):
            text = replace(text, reply_text="")
        if len(text.prompt) <= most:
            return text
        if not text.kept or text.images:
            raise IgnoredRow(f"have a prompt of over {most:,} characters, far past the model's length")
        return replace(text, prompt=text.prompt[-most:] if text.kept.start else text.prompt[:most])

    @cached_property
    def _encoder(self) -> PieceEncoder:
        return PieceEncoder(self.tokenizer)

    def encoded(self, entries: Iterable[Entry]) -> Iterator[EncodedRequest]:
        def with_text(entry: Entry) -> tuple[Entry, RenderedRequest]:
            assert isinstance(entry.text, RenderedRequest)
            return entry, entry.text

        pairs = map(with_text, entries)
        for batch in batches(pairs, lambda pair: len(pair[1].prompt), _BATCH_CHARACTERS, _BATCH_REQUESTS):
            pieces = [
                around(text.prompt, text.images) if isinstance(text.prompt, str) else [] for _, text in batch
            ]
            texts = [
                one for (_, text), own in zip(batch, pieces, strict=True) for one in (*own, text.reply_text)
            ]
            tokens = iter(self._encoder.encode(texts))
            for (entry, text), own in zip(batch, pieces, strict=True):
                yield self._encoded(entry, text, [next(tokens) for _ in own], next(tokens))

    def _encoded(
        self, entry: Entry, text: RenderedRequest, pieces: list[Tokens], reply: Tokens
    ) -> EncodedRequest:
        def whole(images: Iterable[Tokens]) -> Tokens:
            if not pieces:
                return np.array(text.prompt, dtype=np.int32)[text.kept or slice(None)]
            rest = (part for pair in zip(images, pieces[1:], strict=True) for part in pair)
            tokens = np.concatenate([pieces[0], *rest]) if text.images else pieces[0]
            tokens = self.tokenizer.with_added_tokens(tokens) if text.adds_special_tokens else tokens
            return tokens[text.kept] if text.kept else tokens

        if not text.images:
            prompt = served = whole(())
        else:
            # A usage that can be read in two ways does not tell an image's size.
            stated = None if entry.other_logged_length else entry.logged_length
            logged = stated and stated - len(whole(pieces[0][:0] for _ in text.images))
            sizes = self.image_sizes.of(
                text.images, (text.chat or {}).get("mm_processor_kwargs") or {}, logged
            )
            placeholder = self.tokenizer.encode([self.renderer.placeholder or " "])[0][0]
            prompt = whole(
                one.stand_in(size, self.tokenizer.vocab_size)
                for one, size in zip(text.images, sizes, strict=True)
            )
            served = whole(np.full(size, placeholder, dtype=np.int32) for size in sizes)
        return EncodedRequest(entry, text, prompt, _as_written(reply, entry, text.is_cut), served)


def _as_a_message(reply: Document | str) -> Document:
    if isinstance(reply, str):
        return {"content": reply}
    if "output" in reply:
        items = [
            item for item in reply["output"] if item["type"] in ("message", "reasoning", "function_call")
        ]
        messages = responses.messages_of([{"role": "assistant"} | item for item in items])
        return {key: value for message in messages for key, value in message.items()}
    return reply if "role" in reply else next(anthropic.as_chat_messages(reply | {"role": "assistant"}))


def _as_written(reply: Tokens, entry: Entry, is_cut: bool) -> Tokens:
    """None of it is known where the usage shows that the log lacks a part, as it may a thought."""
    if "output" in entry.absent or not len(reply):
        return reply
    if entry.output_length > _SLACK_TOKENS + len(reply) * (1 + _SLACK_SHARE):
        return reply[:0]
    return reply[: entry.output_length] if is_cut else reply
