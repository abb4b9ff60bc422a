"""The words of a tokenizer that stay one token each, in any order."""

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

_FEWEST_WORDS = 256
_MOST_FILLERS = 65_535
_FAST_WIDTH = 8
_WORD_TWICE = re.compile(r" ?([A-Za-z]+) \1")
_SPANS_WORDS = re.compile(r" ?[A-Za-z]+( [A-Za-z]*)+")


@dataclass(frozen=True)
class WordVocabulary:
    words: list[str]
    """Each a space and ASCII letters, so that text made of them needs no JSON escaping."""
    fillers: int
    """The first this many words are equally long, so a run of them is one array lookup."""
    leading_space: bool
    """Whether a prompt's first word keeps its space."""


def safe_vocabulary(tokenizer: Tokenizer) -> WordVocabulary:
    def build(folder: Path) -> None:
        (folder / "words.json").write_text(compact_json(asdict(_find_words(tokenizer))))

    folder = build_once(tokenizer.prepared / f"vocabulary-v1-{tokenizer.fingerprint[:16]}", build)
    return WordVocabulary(**read_json(folder / "words.json"))


def _refusal(tokenizer: Tokenizer, cause: str) -> InputError:
    return InputError(f"{tokenizer.name}: exact prompts are not possible with this tokenizer: {cause}")


def _find_words(tokenizer: Tokenizer) -> WordVocabulary:
    ids = tokenizer.ordinary_ids()
    for text in tokenizer.decode([[token] for token in ids]):
        if _SPANS_WORDS.fullmatch(text):
            raise _refusal(tokenizer, f"its token {text!r} reaches past a word, so neighbours could merge")
    # Decoding a token twice shows its space even where a decoder drops the first one.
    doubled = zip(ids, tokenizer.decode([[token, token] for token in ids]), strict=True)
    candidates = {token: f" {match[1]}" for token, text in doubled if (match := _WORD_TWICE.fullmatch(text))}

    def surviving(leading_space: bool) -> dict[int, str]:
        texts = [(word + word)[0 if leading_space else 1 :] for word in candidates.values()]
        encoded = zip(candidates.items(), tokenizer.encode(texts), strict=True)
        return {token: word for (token, word), again in encoded if again == [token, token]}

    with_space, without_space = surviving(True), surviving(False)
    leading_space = len(with_space) >= len(without_space)
    safe = with_space if leading_space else without_space
    widths = Counter(len(word) for word in safe.values())
    if max(widths.values(), default=0) < _FEWEST_WORDS:
        raise _refusal(tokenizer, f"fewer than {_FEWEST_WORDS} words of one length stay one token each")
    _try_in_other_orders(tokenizer, safe, leading_space)

    width = (
        _FAST_WIDTH if widths[_FAST_WIDTH] >= _FEWEST_WORDS else max(sorted(widths), key=widths.__getitem__)
    )
    words = sorted(safe.values(), key=lambda word: len(word) != width)
    return WordVocabulary(words, min(widths[width], _MOST_FILLERS), leading_space)


def _try_in_other_orders(tokenizer: Tokenizer, safe: dict[int, str], leading_space: bool) -> None:
    shuffled = np.array(list(safe))[np.argsort(RandomStream("vocabulary", 0).keys(len(safe)))].tolist()
    runs = [shuffled[start : start + 500] for start in range(0, len(shuffled), 500)]
    texts = ["".join(map(safe.__getitem__, run))[0 if leading_space else 1 :] for run in runs]
    if tokenizer.encode(texts) != runs:
        raise _refusal(tokenizer, "words that are one token alone encode differently side by side")
