"""Tokenizers, loaded through transformers once and from the cache after that."""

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
# The library takes some 300 bytes a token, so a longer text goes in pieces, each with its surroundings.
_PIECE_CHARACTERS = 1_000_000
_PIECE_TOKENS = 100_000
_SURROUNDINGS = 4096
_MOST_CUTTING_POINTS = 32  # each makes the search for them slower

# Its advice to install PyTorch does not apply to tokenizers.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@dataclass(frozen=True)
class Tokenizer:
    name: str
    origin: str
    folder: Path
    prepared: Path
    """This tokenizer's own folder in the cache."""
    trust_remote_code: bool
    fingerprint: str
    vocab_size: int
    special_ids: frozenset[int]
    added_before: int
    """How many tokens a server adds in front of a text unless told not to."""
    added_after: int

    @property
    def files(self) -> list[Path]:
        return tokenizer_files(self.folder, self.trust_remote_code)

    @cached_property
    def _backend(self) -> Any:
        """What transformers itself would call. Importing transformers takes longer than most runs."""
        saved = self.prepared / "backend.json"
        return _backend_in(saved) if saved.exists() else None

    @cached_property
    def _wrapper(self) -> Any:
        return _from_pretrained(self.folder, self.trust_remote_code)

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        if self._backend is None:
            return [self._wrapper.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        return [
            one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]

    def encode_all(self, texts: Iterable[str], add_special_tokens: bool = False) -> Iterator[Tokens]:
        """Any number of texts, of any length."""
        for batch in batches(texts, lambda text: len(text) + 1, _BATCH_CHARACTERS):
            is_huge = self._backend is not None and len(batch[-1]) > _BATCH_CHARACTERS
            whole = self.encode(batch[:-1] if is_huge else batch, add_special_tokens)
            yield from (np.array(ids, dtype=np.int32) for ids in whole)
            if is_huge:
                yield self._encode_in_pieces(batch[-1], add_special_tokens)

    def _encode_in_pieces(self, text: str, add_special_tokens: bool) -> Tokens:
        """Each token is taken from the piece in which it starts."""
        pieces = []
        for start in range(0, len(text), _PIECE_CHARACTERS):
            before = min(start, _SURROUNDINGS)
            encoded = self._backend.encode(
                text[start - before : start + _PIECE_CHARACTERS + _SURROUNDINGS], add_special_tokens=False
            )
            starts = np.array([offset for offset, _ in encoded.offsets]) - before
            pieces.append(np.array(encoded.ids, dtype=np.int32)[(starts >= 0) & (starts < _PIECE_CHARACTERS)])
        return (
            self.with_added_tokens(np.concatenate(pieces)) if add_special_tokens else np.concatenate(pieces)
        )

    def text_of(self, tokens: Tokens) -> str:
        """As `decode`, for one sequence of any length."""
        pieces = []
        for start in range(0, len(tokens), _PIECE_TOKENS):
            lead = tokens[max(start - 1, 0) : start].tolist()  # a decoder drops the space of a first token
            known, longer = self.decode([lead, lead + tokens[start : start + _PIECE_TOKENS].tolist()])
            pieces.append(longer[len(known) :])
        return "".join(pieces)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        if self._backend is None:
            return [self._wrapper.decode(ids) for ids in sequences]
        texts: list[str] = self._backend.decode_batch(sequences, skip_special_tokens=False)
        return texts

    def cutting_points(self) -> list[str]:
        """Special tokens before which a cut changes no token: matched as they stand, and inside no other."""
        added = list(self._backend.get_added_tokens_decoder().values()) if self._backend else []
        # Where another added token could begin earlier and run into it.
        tails = {token.content[start:] for token in added for start in range(1, len(token.content))}
        starts = {tail[:length] for tail in tails for length in range(1, len(tail) + 1)}
        return [
            token.content
            for token in added
            if token.special
            and not (token.lstrip or token.single_word or token.normalized or token.content[:1].isspace())
            and token.content not in starts
            and not any(token.content[:length] in tails for length in range(1, len(token.content)))
        ][:_MOST_CUTTING_POINTS]

    def with_added_tokens(self, tokens: Tokens) -> Tokens:
        """As a server frames a text, unless it is told not to."""
        frame = np.array(self.encode(["a"], add_special_tokens=True)[0], dtype=np.int32)
        return np.concatenate([frame[: self.added_before], tokens, frame[len(frame) - self.added_after :]])

    def ordinary_ids(self) -> list[int]:
        return [token for token in range(self.vocab_size) if token not in self.special_ids]


@lru_cache(maxsize=2)
def _backend_in(saved: Path) -> Any:
    from tokenizers import Tokenizer as Backend

    return Backend.from_file(str(saved))


def load_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Tokenizer:
    """By profile name or file, hub name, or folder."""
    name = os.fspath(name)
    if profile := profile_for(name):
        return profile_tokenizer(profile, None, trust_remote_code)
    return _load(name, *locate(name, trust_remote_code), trust_remote_code)


def profile_tokenizer(
    profile: Profile, folder: str | None = None, trust_remote_code: bool = False
) -> Tokenizer:
    source = folder or profile.tokenizer
    tokenizer = _load(profile.name, *locate(source, trust_remote_code, profile), trust_remote_code)
    if tokenizer.fingerprint != profile.fingerprint:
        raise InputError(
            f"{source}: not the {profile.name} tokenizer. Its vocabulary has the fingerprint "
            f"{tokenizer.fingerprint}, and the profile pins {profile.fingerprint}."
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
    except Exception as error:  # each tokenizer class fails in its own way
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{folder}: this tokenizer runs its own code. --trust-remote-code allows it."
            ) from None
        raise InputError(
            f"{folder}: transformers cannot load this tokenizer: {' '.join(str(error).split())}"
        ) from None


def _prepare(folder: Path, trust_remote_code: bool, prepared: Path) -> None:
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
