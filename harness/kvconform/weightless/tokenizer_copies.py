"""Makes deep copies of a tokenizer share its vocabulary, so that a copy takes milliseconds and not a second.

vLLM copies the tokenizer for each thread, because a call changes its truncation and padding. No call changes
the vocabulary or the merges, which are nearly all of its size.
"""

import copy
from typing import Any

_COPIERS = vars(copy)["_deepcopy_dispatch"]
_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def share_vocabulary(tokenizer: Any) -> None:
    """Make later deep copies of a transformers tokenizer share its tables, and list its vocabulary once."""
    backend = tokenizer.backend_tokenizer
    _COPIERS[type(backend)] = _copy_backend
    _list_vocabulary_once(tokenizer)
    # Many tokenizers keep the tables that they were built from.
    for name in ("_vocab", "_merges"):
        if table := vars(tokenizer).get(name):
            _share_table(table)


def _copy_backend(backend: Any, memo: object) -> Any:
    """Return a copy of a `tokenizers.Tokenizer` that shares only its model with the original."""
    twin = type(backend)(backend.model)
    for name in _PIPELINE:
        if (stage := getattr(backend, name)) is not None:
            setattr(twin, name, copy.deepcopy(stage))
    added = backend.get_added_tokens_decoder()
    twin.add_tokens([added[token] for token in sorted(added)])
    if backend.truncation:
        twin.enable_truncation(**backend.truncation)
    if backend.padding:
        twin.enable_padding(**backend.padding)
    # Added tokens are numbered as they are added, which need not give them the original's ids.
    if twin.get_added_tokens_decoder() != added:
        return copy.copy(backend)
    twin.vocabulary_of = getattr(backend, "vocabulary_of", backend)
    return twin


def _share_table(table: Any) -> None:
    original_copier = _COPIERS[type(table)]
    _COPIERS[type(table)] = lambda value, memo: value if value is table else original_copier(value, memo)


def _list_vocabulary_once(tokenizer: Any) -> None:
    """Cache the vocabulary, which vLLM lists for each copy of the tokenizer only to find the largest id."""
    backend, vocabulary = tokenizer.backend_tokenizer, tokenizer.get_vocab()
    added = backend.get_added_tokens_decoder()
    # The tokenizer's own class is vLLM's, which asks the next one when it is copied.
    owner: Any = next(kind for kind in type(tokenizer).__mro__[1:] if "get_vocab" in vars(kind))
    original_get_vocab = owner.get_vocab

    def get_vocab(self: Any) -> Any:
        other = self.backend_tokenizer
        is_same = (
            getattr(other, "vocabulary_of", other) is backend and other.get_added_tokens_decoder() == added
        )
        return vocabulary if is_same else original_get_vocab(self)

    owner.get_vocab = get_vocab
