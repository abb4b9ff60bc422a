"""Represents an image in a prompt by a hash and a number of tokens. An image's URL is never opened."""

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

_LOWEST_TOKEN = 256  # Special tokens often have lower ids.


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a request, identified by a hash."""

    identity: str
    data: str | None = field(repr=False)
    """The image in Base64, if the request has the image itself and not only its URL."""

    @property
    def mark(self) -> str:
        """The marker text that stands for this image in a rendered prompt."""
        return f"\0image {self.identity}\0"

    def stand_in(self, tokens: int, vocab_size: int) -> Tokens:
        """Return ordinary tokens that are unique to this image, to take its place in a prompt.

        They have the same effect as vLLM adding the image's hash to the hash of each of its blocks.
        """
        numbers = np.frombuffer(bytes.fromhex(self.identity), "<u4") % (vocab_size - _LOWEST_TOKEN)
        return np.resize(numbers + _LOWEST_TOKEN, tokens).astype(np.int32)


def parse_image(part: Document, settings: Document) -> Image:
    """Return the image in an `image_url` part of a message.

    `settings` are the request's `mm_processor_kwargs`, which vLLM hashes together with the image.
    """
    image_url = part["image_url"]
    url = (image_url.get("url") if isinstance(image_url, dict) else image_url) or ""
    data = url.partition(",")[2] if url.startswith("data:") else None
    if data and data.startswith("[base64_data truncated"):
        raise BadRow(
            "LiteLLM has cut an image out of the logged request. "
            "Start LiteLLM with MAX_BASE64_LENGTH_FOR_LOGGING=0."
        )
    hashed_text = f"{part.get('uuid') or data or url}{compact_json(settings)}"
    return Image(hashlib.sha256(hashed_text.encode()).hexdigest(), data)


def split_at_images(prompt: str, images: Sequence[Image]) -> list[str]:
    """Return the pieces of a rendered prompt that lie before, between and after its images."""
    return (
        re.split("|".join({image.mark for image in images}), prompt, maxsplit=len(images))
        if images
        else [prompt]
    )


@dataclass(frozen=True)
class ImageSizes:
    """Finds how many tokens each image takes: as stated, else by the image processor, else from the usage."""

    stated: int | None = None
    """The number of tokens that the user gave for every image."""
    processor: Document | None = None
    """The model's preprocessor_config.json, with the server's settings applied."""
    _known: dict[str, int] = field(default_factory=dict)

    def token_counts(self, images: Sequence[Image], settings: Document, logged: int | None) -> list[int]:
        """Return the number of tokens of each image of a request.

        `logged` is the part of the logged prompt length that is left for all of the images together. An image
        keeps the size that it first got.
        """
        for image in images:
            if image.identity not in self._known:
                size = self.stated or self._size_from_processor(image, settings)
                if size:
                    self._known[image.identity] = size
        if unknown := Counter(image.identity for image in images if image.identity not in self._known):
            left = (logged or 0) - sum(self._known.get(image.identity, 0) for image in images)
            if left < unknown.total():
                raise InputError(
                    "a request has an image whose number of tokens is unknown: neither the model's image "
                    "processor nor the log's usage gives it. "
                    "Give --trace-image-tokens N, or image_tokens in a case."
                )
            while unknown:
                share = left // unknown.total()
                identity, times = unknown.popitem()
                self._known[identity] = share
                left -= share * times
        return [self._known[image.identity] for image in images]

    def _size_from_processor(self, image: Image, settings: Document) -> int | None:
        """Return an image's number of tokens according to the model's image processor, or None.

        This works for the processors in transformers that can compute it from a width and a height.
        """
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
