"""A copy of a tokenizer that shares the vocabulary equals a full copy."""

import copy
import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import AutoTokenizer

from kvconform.weightless import tokenizer_copies


def small_backend():
    backend = Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "?": 2}, unk_token="?"))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens([AddedToken("<tool>", lstrip=True, normalized=False)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(7, direction="left")
    backend.enable_padding(length=9, pad_id=2, pad_token="?")
    return backend


def test_a_copy_has_every_setting_and_changes_none_of_the_original():
    backend = small_backend()
    whole = backend.to_str()
    twin = tokenizer_copies._copy_backend(backend, {})
    assert (twin.to_str(), twin.vocabulary_of) == (whole, backend)
    twin.no_truncation()
    twin.no_padding()
    twin.add_tokens(["<new>"])
    assert backend.to_str() == whole != twin.to_str()


def test_added_tokens_that_would_get_other_ids_are_copied_in_full():
    backend = small_backend()
    backend.model = models.WordLevel({"a": 0, "<s>": 1, "?": 2, "<tool>": 3}, unk_token="?")
    twin = tokenizer_copies._copy_backend(backend, {})
    assert (twin.to_str(), hasattr(twin, "vocabulary_of")) == (copy.copy(backend).to_str(), False)


@pytest.fixture
def shared(qwen):
    """Qwen3's tokenizer in a subclass, as vLLM has it. The patches are undone afterwards."""
    tokenizer = AutoTokenizer.from_pretrained(qwen.folder)
    patched_class = type("Patched", (type(tokenizer),), {"get_vocab": type(tokenizer).get_vocab})
    tokenizer.__class__ = type("Cached", (patched_class,), {})
    copiers = dict(tokenizer_copies._COPIERS)
    tokenizer_copies.share_vocabulary(tokenizer)
    yield tokenizer
    tokenizer_copies._COPIERS.clear()
    tokenizer_copies._COPIERS.update(copiers)


def test_a_real_tokenizers_copy_is_the_same_until_it_gets_a_new_token(shared):
    twin = copy.deepcopy(copy.deepcopy(shared))
    assert json.loads(twin.backend_tokenizer.to_str()) == json.loads(shared.backend_tokenizer.to_str())
    assert twin.get_vocab() is shared.get_vocab()
    twin.add_tokens(["<brand-new>"])
    assert ("<brand-new>" in twin.get_vocab(), "<brand-new>" in shared.get_vocab()) == (True, False)
