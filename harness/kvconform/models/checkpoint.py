"""Reads a checkpoint's size from its safetensors metadata. No weights are read or downloaded."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

import msgspec

from kvconform.models.weights import Tensor, Weights, sum_weights
from kvconform.support import limits
from kvconform.support.documents import Amount, Document
from kvconform.support.files import user_path

_INDEX_FILE, _UNSHARDED_FILE = "model.safetensors.index.json", "model.safetensors"
_LENGTH_BYTES = 8
_TIMEOUT_S, _THREADS = 30, 8
Opener = Callable[[str], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Checkpoint:
    """The size of a checkpoint, as far as its metadata could be read."""

    weights: Weights | None = None
    """The weights, added up from the headers of all safetensors files."""
    total_bytes: int | None = None
    """The total size in the safetensors index. It is set only if the headers cannot be read."""


class _IndexMetadata(msgspec.Struct, frozen=True):
    """The `metadata` object of a safetensors index."""

    total_size: float | None = None


class _Index(msgspec.Struct, frozen=True):
    """The content of model.safetensors.index.json."""

    weight_map: dict[str, str]
    metadata: _IndexMetadata = _IndexMetadata()


class _Entry(msgspec.Struct, frozen=True):
    """One tensor's entry in a safetensors header."""

    dtype: str
    shape: tuple[Amount, ...]


def read_checkpoint(source: str, config: Document) -> Checkpoint:
    """Read a checkpoint's size from a folder or the Hub. Missing or damaged metadata gives empty fields."""
    folder = user_path(source)
    opener = partial(_open_in_folder, folder) if folder.is_dir() else partial(_open_on_hub, source)
    index = _read_index(opener)
    files = sorted(set(index.weight_map.values())) if index else [_UNSHARDED_FILE]
    if weights := _weights_in_headers(opener, files, config):
        return Checkpoint(weights)
    size = index.metadata.total_size if index else None
    return Checkpoint(total_bytes=int(size) if size and size >= 1 else None)


def _read_index(opener: Opener) -> _Index | None:
    try:
        with opener(_INDEX_FILE) as file:
            return msgspec.json.decode(file.read(limits.LINE_CHARACTERS), type=_Index)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None


def _weights_in_headers(opener: Opener, files: list[str], config: Document) -> Weights | None:
    if not all(Path(name).name == name and name.endswith(".safetensors") for name in files):
        return None
    pool = ThreadPoolExecutor(_THREADS)
    try:
        headers = list(pool.map(partial(_read_header, opener), files))
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None
    finally:
        pool.shutdown(cancel_futures=True)
    return sum_weights((tensor for header in headers for tensor in header), config)


def _read_header(opener: Opener, name: str) -> list[Tensor]:
    """Read the JSON at the start of a safetensors file, which lists its tensors."""
    with opener(name) as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > limits.LINE_CHARACTERS:  # The text of a Git LFS pointer reads as a huge length.
            raise ValueError("not a safetensors file")
        header = msgspec.convert(json.loads(file.read(length)), dict[str, object])
    header.pop("__metadata__", None)
    entries = msgspec.convert(header, dict[str, _Entry])
    return [Tensor(name, entry.shape, entry.dtype) for name, entry in entries.items()]


def _open_in_folder(folder: Path, name: str) -> IO[bytes]:
    return (folder / name).open("rb")


@contextmanager
def _open_on_hub(model: str, name: str) -> Iterator[IO[bytes]]:
    """Open a file on the Hugging Face Hub as a stream.

    huggingface_hub's header reader would download the whole file from a mirror that ignores byte ranges.
    """
    import requests
    import urllib3
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("offline mode is on (HF_HUB_OFFLINE)")
    url = hf_hub_url(model, name)
    with requests.get(url, headers=build_hf_headers(), stream=True, timeout=_TIMEOUT_S) as response:
        response.raise_for_status()
        response.raw.decode_content = True
        try:
            yield cast(IO[bytes], response.raw)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(str(error)) from error
