"""Loads tokenizers, through transformers the first time and from kvconform's cache after that."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvconform.errors import InputError
from kvconform.models.locate import locate, tokenizer_files
from kvconform.models.profiles import Profile, profile_for
from kvconform.support.batches import batches
from kvconform.support.directories import build_once, cache_dir
from kvconform.support.documents import compact_json, json_text, read_json
from kvconform.support.files import file_sha256

Tokens = NDArray[np.int32]
_BATCH_CHARACTERS = 4_000_000
# Encoding takes about 300 bytes of memory per token, so a longer text is encoded in overlapping pieces.
_PIECE_CHARACTERS = 1_000_000
_PIECE_TOKENS = 100_000
_OVERLAP_CHARACTERS = 4096
_MAX_CUTTING_POINTS = 32  # Each one slows down the search for them in a text.

# transformers advises installing PyTorch, which tokenizers do not need.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer, with the facts about it that kvconform has cached."""

    name: str
    origin: str
    """A phrase that says where the tokenizer's files came from."""
    folder: Path
    prepared: Path
    """This tokenizer's folder in kvconform's cache."""
    trust_remote_code: bool
    fingerprint: str
    vocab_size: int
    special_ids: frozenset[int]
    added_before: int
    """The number of special tokens that a server adds in front of a text by default."""
    added_after: int

    @property
    def files(self) -> list[Path]:
        return tokenizer_files(self.folder, self.trust_remote_code)

    @cached_property
    def _backend(self) -> Any:
        """The `tokenizers` object that transformers would call, or None if transformers is needed.

        Calling it directly saves importing transformers, which takes longer than most runs.
        """
        saved = self.prepared / "backend.json"
        return _load_backend(saved) if saved.exists() else None

    @cached_property
    def _wrapper(self) -> Any:
        return _from_pretrained(self.folder, self.trust_remote_code)

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        if self._backend is None:
            return [self._wrapper.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        return [
            encoding.ids
            for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]

    def encode_all(self, texts: Iterable[str], add_special_tokens: bool = False) -> Iterator[Tokens]:
        """Yield the tokens of each text. Texts are batched and split, so their number and length are free."""
        for batch in batches(texts, lambda text: len(text) + 1, _BATCH_CHARACTERS):
            is_huge = self._backend is not None and len(batch[-1]) > _BATCH_CHARACTERS
            whole = self.encode(batch[:-1] if is_huge else batch, add_special_tokens)
            yield from (np.array(ids, dtype=np.int32) for ids in whole)
            if is_huge:
                yield self._encode_in_pieces(batch[-1], add_special_tokens)

    def _encode_in_pieces(self, text: str, add_special_tokens: bool) -> Tokens:
        """Encode a long text in overlapping pieces, taking each token from the piece in which it starts."""
        pieces = []
        for start in range(0, len(text), _PIECE_CHARACTERS):
            before = min(start, _OVERLAP_CHARACTERS)
            encoded = self._backend.encode(
                text[start - before : start + _PIECE_CHARACTERS + _OVERLAP_CHARACTERS],
                add_special_tokens=False,
            )
            starts = np.array([offset for offset, _ in encoded.offsets]) - before
            pieces.append(np.array(encoded.ids, dtype=np.int32)[(starts >= 0) & (starts < _PIECE_CHARACTERS)])
        return (
            self.with_added_tokens(np.concatenate(pieces)) if add_special_tokens else np.concatenate(pieces)
        )

    def text_of(self, tokens: Tokens) -> str:
        """Decode one token sequence of any length."""
        pieces = []
        for start in range(0, len(tokens), _PIECE_TOKENS):
            # The previous token is decoded too, because a decoder drops the leading space of its input.
            previous = tokens[max(start - 1, 0) : start].tolist()
            previous_text, text = self.decode(
                [previous, previous + tokens[start : start + _PIECE_TOKENS].tolist()]
            )
            pieces.append(text[len(previous_text) :])
        return "".join(pieces)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        if self._backend is None:
            return [self._wrapper.decode(ids) for ids in sequences]
        texts: list[str] = self._backend.decode_batch(sequences, skip_special_tokens=False)
        return texts

    def cutting_points(self) -> list[str]:
        """Return the special tokens before which a text can be cut without changing its tokenization.

        Such a token is matched literally, and cannot overlap another added token.
        """
        added = list(self._backend.get_added_tokens_decoder().values()) if self._backend else []
        # A token is unsafe to cut at if another added token could begin earlier and overlap it.
        tails = {token.content[start:] for token in added for start in range(1, len(token.content))}
        starts = {tail[:length] for tail in tails for length in range(1, len(tail) + 1)}
        return [
            token.content
            for token in added
            if token.special
            and not (token.lstrip or token.single_word or token.normalized or token.content[:1].isspace())
            and token.content not in starts
            and not any(token.content[:length] in tails for length in range(1, len(token.content)))
        ][:_MAX_CUTTING_POINTS]

    def with_added_tokens(self, tokens: Tokens) -> Tokens:
        """Return `tokens` with the special tokens that a server adds around a text by default."""
        frame = np.array(self.encode(["a"], add_special_tokens=True)[0], dtype=np.int32)
        return np.concatenate([frame[: self.added_before], tokens, frame[len(frame) - self.added_after :]])

    def ordinary_ids(self) -> list[int]:
        """Return the ids of all tokens that are not special."""
        return [token for token in range(self.vocab_size) if token not in self.special_ids]


@lru_cache(maxsize=2)
def _load_backend(saved: Path) -> Any:
    from tokenizers import Tokenizer as Backend

    return Backend.from_file(str(saved))


def load_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Tokenizer:
    """Load a tokenizer by a profile's name or file, a Hub name, or a folder."""
    name = os.fspath(name)
    if profile := profile_for(name):
        return profile_tokenizer(profile, None, trust_remote_code)
    return _load(name, *locate(name, trust_remote_code), trust_remote_code)


def profile_tokenizer(
    profile: Profile, folder: str | None = None, trust_remote_code: bool = False
) -> Tokenizer:
    """Load a profile's tokenizer, from `folder` if given, and check its fingerprint."""
    source = folder or profile.tokenizer
    tokenizer = _load(profile.name, *locate(source, trust_remote_code, profile), trust_remote_code)
    if tokenizer.fingerprint != profile.fingerprint:
        raise InputError(
            f"{source}: not the {profile.name} tokenizer. Its vocabulary has the fingerprint "
            f"{tokenizer.fingerprint}, and the profile pins {profile.fingerprint}. Give the tokenizer "
            "that the profile was made with, or make a new profile with `kvconform profile`."
        )
    return tokenizer


def _load(name: str, folder: Path, origin: str, trust_remote_code: bool) -> Tokenizer:
    # The vocabulary alone does not decide how text splits, so the key covers the files and the libraries.
    contents = [(path.name, file_sha256(path)) for path in tokenizer_files(folder, trust_remote_code)]
    if not contents:
        raise InputError(f"{folder}: no tokenizer files are in this folder")
    key = _digest([contents, version("transformers"), version("tokenizers"), trust_remote_code])
    prepared = build_once(
        cache_dir("tokenizers", f"prepared-v1-{key[:24]}"), lambda to: _prepare(folder, trust_remote_code, to)
    )
    facts = read_json(prepared / "facts.json")
    facts["special_ids"] = frozenset(facts["special_ids"])
    return Tokenizer(name, origin, folder, prepared, trust_remote_code, **facts)


def _digest(value: object) -> str:
    return hashlib.sha256(compact_json(value).encode()).hexdigest()


def _from_pretrained(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code)
    except Exception as error:  # Each tokenizer class raises different errors.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{folder}: this tokenizer runs its own code. If you trust it, give --trust-remote-code."
            ) from None
        raise InputError(
            f"{folder}: transformers cannot load this tokenizer: {' '.join(str(error).split())}"
        ) from None


def _prepare(folder: Path, trust_remote_code: bool, prepared: Path) -> None:
    """Load a tokenizer with transformers, and save into `prepared` what later runs need to skip that."""
    wrapper = _from_pretrained(folder, trust_remote_code)
    added = getattr(wrapper, "added_tokens_decoder", {})
    bare, whole = (wrapper.encode("a", add_special_tokens=add) for add in (False, True))
    before = whole.index(bare[0]) if bare else 0
    facts = {
        "fingerprint": _digest(sorted((token, text) for text, token in wrapper.get_vocab().items())),
        "vocab_size": wrapper.vocab_size,
        "special_ids": sorted(
            {*wrapper.all_special_ids, *(token for token in added if added[token].special)}
        ),
        "added_before": before,
        "added_after": len(whole) - len(bare) - before,
    }
    (prepared / "facts.json").write_text(json_text(facts))
    # Remote code may override encoding, so only transformers' own classes can be bypassed.
    if hasattr(wrapper, "backend_tokenizer") and type(wrapper).__module__.startswith("transformers."):
        wrapper.backend_tokenizer.no_truncation()
        wrapper.backend_tokenizer.no_padding()
        wrapper.backend_tokenizer.save(str(prepared / "backend.json"), pretty=False)
