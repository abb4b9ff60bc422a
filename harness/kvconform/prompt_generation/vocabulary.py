"""Finding a tokenizer's safe words: words that each encode to one token, in any order."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.directories import build_once
from kvconform.support.documents import compact_json, read_json
from kvconform.support.seeded import RandomStream

_MIN_WORDS = 256
_MAX_FILLERS = 65_535
_FAST_WIDTH = 8
_WORD_TWICE = re.compile(r" ?([A-Za-z]+) \1")
_SPANS_WORDS = re.compile(r" ?[A-Za-z]+( [A-Za-z]*)+")


@dataclass(frozen=True)
class WordVocabulary:
    """The safe words of one tokenizer, from which prompts are generated."""

    words: list[str]
    """Each word is a space followed by ASCII letters, so text made of them needs no JSON escaping."""
    fillers: int
    """The number of filler words at the start of `words`. They are equally long, so a sequence of them takes
    one array lookup."""
    leading_space: bool
    """If true, a prompt's first word keeps its leading space."""


def safe_vocabulary(tokenizer: Tokenizer) -> WordVocabulary:
    """Return a tokenizer's safe words, which are computed once and then cached on disk."""

    def build(folder: Path) -> None:
        (folder / "words.json").write_text(compact_json(asdict(_find_words(tokenizer))))

    folder = build_once(tokenizer.prepared / f"vocabulary-v1-{tokenizer.fingerprint[:16]}", build)
    return WordVocabulary(**read_json(folder / "words.json"))


def _unusable_tokenizer_error(tokenizer: Tokenizer, cause: str) -> InputError:
    return InputError(
        f"{tokenizer.name}: exact prompts are not possible with this tokenizer: {cause}. "
        "Use another tokenizer."
    )


def _find_words(tokenizer: Tokenizer) -> WordVocabulary:
    ids = tokenizer.ordinary_ids()
    for text in tokenizer.decode([[token] for token in ids]):
        if _SPANS_WORDS.fullmatch(text):
            raise _unusable_tokenizer_error(
                tokenizer, f"its token {text!r} reaches past a word, so adjacent words could merge"
            )
    # Each token is decoded twice in a row, because some decoders drop the first leading space.
    doubled = zip(ids, tokenizer.decode([[token, token] for token in ids]), strict=True)
    candidates = {token: f" {match[1]}" for token, text in doubled if (match := _WORD_TWICE.fullmatch(text))}

    def single_token_words(leading_space: bool) -> dict[int, str]:
        texts = [(word + word)[0 if leading_space else 1 :] for word in candidates.values()]
        encoded = zip(candidates.items(), tokenizer.encode(texts), strict=True)
        return {token: word for (token, word), token_ids in encoded if token_ids == [token, token]}

    with_space, without_space = single_token_words(True), single_token_words(False)
    leading_space = len(with_space) >= len(without_space)
    safe = with_space if leading_space else without_space
    widths = Counter(len(word) for word in safe.values())
    if max(widths.values(), default=0) < _MIN_WORDS:
        raise _unusable_tokenizer_error(
            tokenizer, f"fewer than {_MIN_WORDS} words of one length stay one token each"
        )
    _verify_shuffled_words(tokenizer, safe, leading_space)

    width = _FAST_WIDTH if widths[_FAST_WIDTH] >= _MIN_WORDS else max(sorted(widths), key=widths.__getitem__)
    words = sorted(safe.values(), key=lambda word: len(word) != width)
    return WordVocabulary(words, min(widths[width], _MAX_FILLERS), leading_space)


def _verify_shuffled_words(tokenizer: Tokenizer, safe: dict[int, str], leading_space: bool) -> None:
    """Raise an error unless the words still encode to one token each when they are shuffled and joined."""
    shuffled = np.array(list(safe))[np.argsort(RandomStream("vocabulary", 0).keys(len(safe)))].tolist()
    runs = [shuffled[start : start + 500] for start in range(0, len(shuffled), 500)]
    texts = ["".join(map(safe.__getitem__, run))[0 if leading_space else 1 :] for run in runs]
    if tokenizer.encode(texts) != runs:
        raise _unusable_tokenizer_error(
            tokenizer, "words that are one token alone encode differently side by side"
        )
