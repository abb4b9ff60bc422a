"""Renders a logged request as a prompt, and tokenizes the prompt and its reply."""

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
from kvconform.tokenization.images import Image, ImageSizes, split_at_images
from kvconform.tokenization.rendering import Renderer, RenderSettings
from kvconform.traces.readers import values
from kvconform.traces.readers.entries import Api, Entry, RequestText
from kvconform.traces.readers.logs.messages import BAD_REQUEST_ADVICE
from kvconform.traces.readers.logs.shapes import SHAPE_ERRORS
from kvconform.traces.readers.values import BadRow, IgnoredRow

_BATCH_CHARACTERS = 8_000_000
_BATCH_REQUESTS = 4096
_CHAT_ONLY_FIELDS = ("truncate_prompt_tokens", "documents", "continue_final_message", "add_special_tokens")
_CUT_BY_LITELLM = re.compile(r"\(litellm_truncated skipped \d+ chars")
# A tool parser changes the spacing of a call, which changes its number of tokens by about this much.
_SLACK_TOKENS = 8
_SLACK_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class RenderedRequest(RequestText):
    """A request in the API that it will be sent to, with the prompt that the server will render from it."""

    chat: Document | None = field(default=None, repr=False)
    """The request's body for /v1/chat/completions, or None for a completion request."""
    prompt: str | list[int] = field(default="", repr=False)
    reply_text: str = field(default="", repr=False)
    adds_special_tokens: bool = False
    images: tuple[Image, ...] = ()
    truncation: slice | None = None
    """The slice of the prompt's tokens that remains, if the request asks for truncation."""


@dataclass(frozen=True)
class EncodedRequest:
    """A rendered request with the tokens of its prompt and of its logged reply."""

    entry: Entry
    text: RenderedRequest
    prompt: Tokens = field(repr=False)
    """The prompt's tokens, with unique ordinary tokens in place of each image."""
    reply: Tokens = field(repr=False)
    with_placeholders: Tokens = field(repr=False)
    """The prompt's tokens on a server that gets the real images, which repeats a placeholder for each."""

    @property
    def completion_body(self) -> Document:
        """The fields of a /v1/completions request that has the same prompt tokens."""
        if self.text.images or self.text.truncation:
            return {"prompt": self.prompt.tolist(), "add_special_tokens": False}
        return {"prompt": self.text.prompt, "add_special_tokens": self.text.adds_special_tokens}


@dataclass(frozen=True)
class RequestEncoder:
    """Turns logged requests into tokens with one model's chat template and tokenizer."""

    find_tokenizer: Callable[[], Tokenizer]
    """Loads the tokenizer. It is called only if the source holds text."""
    template: Path | None = None
    settings: RenderSettings = field(default_factory=RenderSettings)
    api: Api = "completions"
    """The API that chat requests are converted to. With "completions" they stay as they are."""
    server_adds_bos: bool = False
    max_model_len: int | None = None
    """The server's --max-model-len, if it is known."""
    image_sizes: ImageSizes = field(default_factory=ImageSizes)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.find_tokenizer()

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(chat_template(self.tokenizer, self.template), self.settings)

    def render(self, entry: Entry) -> Entry:
        """Return the entry with its text rendered as a prompt.

        Raises BadRow for a request that cannot be rendered, and IgnoredRow for one that is far too long.
        """
        assert entry.text
        try:
            text = self._apply_limits(self._render(entry.text))
            "".join(part for part in (text.prompt, text.reply_text) if isinstance(part, str)).encode()
        except UnicodeEncodeError:
            raise BadRow(
                "the request's text holds half of a surrogate pair, which no tokenizer accepts. "
                "Repair the row, or give --skip-bad-rows."
            ) from None
        except SHAPE_ERRORS as error:
            missing = f": {error.args[0]} is missing" if isinstance(error, KeyError) else ""
            raise BadRow(
                f"a message or a tool is not in the shape of its API{missing}. {BAD_REQUEST_ADVICE}"
            ) from None
        if not text.prompt:
            raise BadRow("the request's prompt is empty. --skip-bad-rows leaves such rows out.")
        if isinstance(text.prompt, str) and _CUT_BY_LITELLM.search(text.prompt):
            raise BadRow(
                "LiteLLM has cut the logged prompt short. "
                "Give LiteLLM a larger MAX_STRING_LENGTH_PROMPT_IN_DB."
            )
        return structs.replace(entry, text=text)

    def with_body(self, text: RenderedRequest, body: Document) -> RenderedRequest:
        """Return a request rendered from another body, which is a chat unless the request is a completion."""
        if text.chat:
            prompt, images = self.renderer.prompt_and_images(body)
            text = replace(text, chat=body, prompt=prompt, images=tuple(images))
        else:
            text = replace(text, prompt=body["prompt"] or text.prompt)
        return self._apply_limits(replace(text, truncation=self._truncation_slice(body)))

    def _render(self, text: RequestText) -> RenderedRequest:
        if text.api == "completions":
            if self.api != "completions":
                raise BadRow(
                    f"the request has a prompt and no messages, so it cannot be sent with api: {self.api}. "
                    "Give the case api: completions."
                )
            adds_special_tokens = bool(text.body.get("add_special_tokens", self.server_adds_bos))
            reply = text.reply.get("content") if isinstance(text.reply, dict) else text.reply
            return RenderedRequest(
                text.api,
                text.body,
                hit_token_limit=text.hit_token_limit,
                prompt=text.body["prompt"],
                reply_text=reply if isinstance(reply, str) else "",
                adds_special_tokens=adds_special_tokens,
                truncation=self._truncation_slice(text.body),
            )
        turns = text.body.get("messages") or text.body.get("input")
        if isinstance(turns, list) and len(turns) > limits.MESSAGES:
            raise IgnoredRow(f"have over {limits.MESSAGES:,} messages, far past the model's length")
        sent = self._convert_api(text)
        chat = self.renderer.chat_body(sent)
        prompt, images = self.renderer.prompt_and_images(chat)
        return RenderedRequest(
            sent.api,
            sent.body,
            hit_token_limit=text.hit_token_limit,
            chat=chat,
            prompt=prompt,
            reply_text=self.renderer.reply(_as_chat_message(text.reply)) if text.reply else "",
            adds_special_tokens=bool(chat.get("add_special_tokens")),
            images=tuple(images),
            truncation=self._truncation_slice(chat),
        )

    def _convert_api(self, text: RequestText) -> RequestText:
        """Return a request in the API that it will be sent to.

        A request with a `previous_response_id` is sent as a chat, because the server under test has not
        stored that response.
        """
        if self.api in ("completions", text.api) and not text.earlier_turns:
            return text
        chat = self.renderer.chat_body(text)
        if self.api in ("chat", "completions", text.api):
            return RequestText("chat", chat)
        if name := next(filter(chat.get, _CHAT_ONLY_FIELDS), None):
            raise BadRow(
                f"the request's {name} cannot be sent with api: {self.api}. Give the case api: chat."
            )
        return RequestText(
            self.api, anthropic.as_messages(chat) if self.api == "messages" else responses.as_responses(chat)
        )

    def _truncation_slice(self, body: Document) -> slice | None:
        """Return the slice of the prompt's tokens that `truncate_prompt_tokens` keeps, or None if unset."""
        if not values.has(body, "truncate_prompt_tokens"):
            return None
        max_tokens = values.count(body, "truncate_prompt_tokens", -1)
        if max_tokens < 0:  # -1 keeps one token fewer than the server's --max-model-len.
            max_tokens = (self.max_model_len or limits.PROMPT_TOKENS) - 1
        if not max_tokens:
            raise BadRow(
                "the request's truncate_prompt_tokens leaves no prompt. --skip-bad-rows leaves such rows out."
            )
        return slice(max_tokens) if body.get("truncation_side") == "right" else slice(-max_tokens, None)

    def _apply_limits(self, text: RenderedRequest) -> RenderedRequest:
        """Apply the limit on characters to a prompt and its reply, before either is tokenized."""
        max_characters = limits.prompt_characters(self.max_model_len)
        if len(text.reply_text) > max_characters or _CUT_BY_LITELLM.search(text.reply_text):
            text = replace(text, reply_text="")
        if len(text.prompt) <= max_characters:
            return text
        if not text.truncation or text.images:
            raise IgnoredRow(
                f"have a prompt of over {max_characters:,} characters, far past the model's length"
            )
        return replace(
            text,
            prompt=text.prompt[-max_characters:] if text.truncation.start else text.prompt[:max_characters],
        )

    @cached_property
    def _piece_encoder(self) -> PieceEncoder:
        return PieceEncoder(self.tokenizer)

    def encode(self, entries: Iterable[Entry]) -> Iterator[EncodedRequest]:
        """Tokenize rendered entries in batches, and yield them in order."""

        def with_text(entry: Entry) -> tuple[Entry, RenderedRequest]:
            assert isinstance(entry.text, RenderedRequest)
            return entry, entry.text

        pairs = map(with_text, entries)
        for batch in batches(pairs, lambda pair: len(pair[1].prompt), _BATCH_CHARACTERS, _BATCH_REQUESTS):
            pieces = [
                split_at_images(text.prompt, text.images) if isinstance(text.prompt, str) else []
                for _, text in batch
            ]
            texts = [
                piece
                for (_, text), request_pieces in zip(batch, pieces, strict=True)
                for piece in (*request_pieces, text.reply_text)
            ]
            tokens = iter(self._piece_encoder.encode(texts))
            for (entry, text), request_pieces in zip(batch, pieces, strict=True):
                yield self._assemble(entry, text, [next(tokens) for _ in request_pieces], next(tokens))

    def _assemble(
        self, entry: Entry, text: RenderedRequest, pieces: list[Tokens], reply: Tokens
    ) -> EncodedRequest:
        """Join the tokens of a prompt's text pieces with those of its images."""

        def join_tokens(images: Iterable[Tokens]) -> Tokens:
            if not pieces:
                return np.array(text.prompt, dtype=np.int32)[text.truncation or slice(None)]
            rest = (part for pair in zip(images, pieces[1:], strict=True) for part in pair)
            tokens = np.concatenate([pieces[0], *rest]) if text.images else pieces[0]
            tokens = self.tokenizer.with_added_tokens(tokens) if text.adds_special_tokens else tokens
            return tokens[text.truncation] if text.truncation else tokens

        if not text.images:
            prompt = with_placeholders = join_tokens(())
        else:
            # An ambiguous usage cannot give an image's size.
            logged_length = None if entry.other_logged_length else entry.logged_length
            image_tokens = (
                logged_length - len(join_tokens(pieces[0][:0] for _ in text.images))
                if logged_length
                else None
            )
            sizes = self.image_sizes.token_counts(
                text.images, (text.chat or {}).get("mm_processor_kwargs") or {}, image_tokens
            )
            placeholder = self.tokenizer.encode([self.renderer.placeholder or " "])[0][0]
            prompt = join_tokens(
                image.stand_in(size, self.tokenizer.vocab_size)
                for image, size in zip(text.images, sizes, strict=True)
            )
            with_placeholders = join_tokens(np.full(size, placeholder, dtype=np.int32) for size in sizes)
        return EncodedRequest(
            entry, text, prompt, _generated_tokens(reply, entry, text.hit_token_limit), with_placeholders
        )


def _as_chat_message(reply: Document | str) -> Document:
    """Return a logged reply in any of the APIs as one chat message."""
    if isinstance(reply, str):
        return {"content": reply}
    if "output" in reply:
        items = [
            item for item in reply["output"] if item["type"] in ("message", "reasoning", "function_call")
        ]
        messages = responses.messages_of([{"role": "assistant"} | item for item in items])
        return {key: value for message in messages for key, value in message.items()}
    return reply if "role" in reply else next(anthropic.as_chat_messages(reply | {"role": "assistant"}))


def _generated_tokens(reply: Tokens, entry: Entry, is_cut: bool) -> Tokens:
    """Return the tokens that the model generated, as far as the log shows them.

    The result is empty if the usage shows that the logged reply lacks a part, such as its reasoning.
    """
    if "output" in entry.absent or not len(reply):
        return reply
    if entry.output_length > _SLACK_TOKENS + len(reply) * (1 + _SLACK_SHARE):
        return reply[:0]
    return reply[: entry.output_length] if is_cut else reply
