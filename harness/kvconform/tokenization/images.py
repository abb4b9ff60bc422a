"""An image in a prompt, by its identity and its number of tokens. No address is ever opened."""

import base64
import hashlib
import io
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokens
from kvconform.support.documents import Document, compact_json
from kvconform.traces.readers.values import BadRow

_LOWEST_TOKEN = 256  # special tokens are often below


@dataclass(frozen=True, slots=True)
class Image:
    identity: str
    data: str | None = field(repr=False)
    """In Base64, where the request holds the image itself."""

    @property
    def mark(self) -> str:
        """What stands for it in a rendered prompt."""
        return f"\0image {self.identity}\0"

    def stand_in(self, tokens: int, vocab_size: int) -> Tokens:
        """Ordinary tokens that only this image has, as vLLM adds its hash to that of each of its blocks."""
        numbers = np.frombuffer(bytes.fromhex(self.identity), "<u4") % (vocab_size - _LOWEST_TOKEN)
        return np.resize(numbers + _LOWEST_TOKEN, tokens).astype(np.int32)


def image_in(part: Document, settings: Document) -> Image:
    """`settings` are the request's own for the processor, which vLLM hashes with the image."""
    stated = part["image_url"]
    url = (stated.get("url") if isinstance(stated, dict) else stated) or ""
    data = url.partition(",")[2] if url.startswith("data:") else None
    if data and data.startswith("[base64_data truncated"):
        raise BadRow(
            "LiteLLM has cut an image out of it. Start LiteLLM with MAX_BASE64_LENGTH_FOR_LOGGING=0."
        )
    named = f"{part.get('uuid') or data or url}{compact_json(settings)}"
    return Image(hashlib.sha256(named.encode()).hexdigest(), data)


def around(prompt: str, images: Sequence[Image]) -> list[str]:
    """The texts before, between and after them."""
    return (
        re.split("|".join({image.mark for image in images}), prompt, maxsplit=len(images))
        if images
        else [prompt]
    )


@dataclass(frozen=True)
class ImageSizes:
    stated: int | None = None
    processor: Document | None = None
    """The model's preprocessor_config.json, under the server's own settings."""
    _known: dict[str, int] = field(default_factory=dict)

    def of(self, images: Sequence[Image], settings: Document, logged: int | None) -> list[int]:
        """`logged` is what the usage leaves for all of them. An image keeps the size that it first got."""
        for image in images:
            if image.identity not in self._known and (
                size := self.stated or self._processed(image, settings)
            ):
                self._known[image.identity] = size
        if unknown := Counter(image.identity for image in images if image.identity not in self._known):
            left = (logged or 0) - sum(self._known.get(image.identity, 0) for image in images)
            if left < unknown.total():
                raise InputError(
                    "a request has an image whose tokens neither the model's processor nor the log's usage "
                    "tells. Give --trace-image-tokens N, or image_tokens in a case."
                )
            while unknown:
                share = left // unknown.total()
                identity, times = unknown.popitem()
                self._known[identity], left = share, left - share * times
        return [self._known[image.identity] for image in images]

    def _processed(self, image: Image, settings: Document) -> int | None:
        """By transformers, for the processors that can tell it from a width and a height."""
        if not (image.data and self.processor):
            return None
        import transformers
        from PIL import Image as Pictures

        config = self.processor | settings
        name = str(config.get("image_processor_type")).removesuffix("Fast")
        with (
            suppress(
                AttributeError, ImportError, OSError, TypeError, ValueError, Pictures.DecompressionBombError
            ),
            warnings.catch_warnings(action="ignore"),
        ):
            processor = getattr(transformers, f"{name}Pil")(**config)
            width, height = Pictures.open(io.BytesIO(base64.b64decode(image.data))).size
            return int(processor.get_number_of_image_patches(height, width, {}) // processor.merge_size**2)
        return None
