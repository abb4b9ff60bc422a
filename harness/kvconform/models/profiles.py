"""Model profiles, which give a model's config, where its tokenizer is, and that tokenizer's fingerprint."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import to_builtins

from kvconform.errors import InputError
from kvconform.models import shape
from kvconform.models.weights import Weights, config_hash
from kvconform.support.directories import FIXTURES
from kvconform.support.documents import Document, convert_document, suggestion, validate_document
from kvconform.support.files import user_path
from kvconform.support.yaml_files import read_yaml

PROFILE_SUFFIX = ".profile.yaml"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
MODELOPT_FILE = "hf_quant_config.json"
DEFAULT_MAX_MODEL_LEN = 40_960


@dataclass(frozen=True)
class Profile:
    """All that a weightless server needs to know about a model."""

    name: str
    tokenizer: str
    """The tokenizer's Hub name or folder."""
    fingerprint: str
    """The SHA-256 that the tokenizer's vocabulary must have."""
    max_model_len: int
    rebuild: str | None
    """If set, the tokenizer can be rebuilt offline when the Hub does not provide it."""
    config: Document = field(compare=False, repr=False)
    """The model's config.json."""
    path: Path | None = field(default=None, compare=False, repr=False)
    """The file that the profile was read from."""
    borrows_tokenizer: bool = False
    """True if the tokenizer is another model's, so that only a weightless server can serve the profile."""
    image_processor: Document | None = field(default=None, compare=False, repr=False)
    """The model's preprocessor_config.json."""
    weights: Weights | None = field(default=None, compare=False, repr=False)
    """The size of the weights, or None until they are counted.

    Only a case with a load, or with a guessed cache size, needs it.
    """
    checkpoint_bytes: int | None = field(default=None, compare=False, repr=False)
    """The total in the checkpoint's safetensors index, for weights that are yet to be counted."""

    def as_document(self, saved_in: Path) -> Document:
        """Return the content of a profile file that will be saved in the folder `saved_in`."""
        is_folder = Path(self.tokenizer).is_absolute()
        document = {
            "version": 1,
            "name": self.name,
            "tokenizer": _portable_path(Path(self.tokenizer), saved_in) if is_folder else self.tokenizer,
            "fingerprint": self.fingerprint,
            "max_model_len": self.max_model_len,
            "rebuild": self.rebuild,
            "borrows_tokenizer": self.borrows_tokenizer or None,
            "weights": to_builtins(self.weights),
            "checkpoint_bytes": None if self.weights else self.checkpoint_bytes,
            "config": self.config,
            "image_processor": self.image_processor,
        }
        return {key: value for key, value in document.items() if value is not None}

    @property
    def served_names(self) -> set[str]:
        """The names by which a server may call this model."""
        return {self.name} if self.borrows_tokenizer else {self.name, self.tokenizer}

    @property
    def kv_bytes_per_token(self) -> int:
        return shape.kv_bytes_per_token(self.config)


def _portable_path(folder: Path, saved_in: Path) -> str:
    """Return `folder` relative to `saved_in`, so that a repository can be moved.

    A folder that shares only the root with `saved_in`, such as /models, stays absolute.
    """
    folder, saved_in = (Path(os.path.abspath(path)) for path in (folder, saved_in))  # noqa: PTH100
    if os.path.commonpath([folder, saved_in]) == folder.anchor:
        return str(folder)
    relative = os.path.relpath(folder, saved_in)
    return relative if relative.startswith("..") else f"./{relative}"


def built_in_profiles() -> dict[str, Path]:
    """Return the file of each built-in profile, by name."""
    files = sorted((FIXTURES / "models").glob(f"*{PROFILE_SUFFIX}"))
    return {path.name.removesuffix(PROFILE_SUFFIX): path for path in files}


def is_profile(name: str) -> bool:
    """Return whether `name` is a built-in profile's name or a profile file's name."""
    return name in built_in_profiles() or name.endswith(PROFILE_SUFFIX)


def load_profile(name: str, relative_to: Path = Path()) -> Profile:
    """Load a built-in profile by its name, or the user's profile by its file."""
    known = built_in_profiles()
    if not is_profile(name):
        raise InputError(
            f"unknown model profile {name!r}. {suggestion(name, list(known))} "
            f"For a model of your own, name a *{PROFILE_SUFFIX} file; `kvconform profile` writes one."
        )
    path = known.get(name) or relative_to / user_path(name)
    return _read_profile(path.absolute(), path.stat().st_mtime_ns if path.exists() else 0)


def profile_for(tokenizer: str) -> Profile | None:
    """Return the profile that a tokenizer's name refers to. A built-in profile also matches its Hub name."""
    if is_profile(tokenizer):
        return load_profile(tokenizer)
    known = () if Path(tokenizer).is_dir() else map(load_profile, built_in_profiles())
    return next(
        (profile for profile in known if profile.tokenizer == tokenizer and not profile.borrows_tokenizer),
        None,
    )


@functools.cache
def _read_profile(path: Path, _modified: int) -> Profile:
    """Read a profile file.

    `_modified` is only part of the cache key, so that an edited file is read again.
    """
    # Floats stay floats, because transformers refuses 7 where a config has 7.0.
    document = validate_document(read_yaml(path, keep_floats_under="config"), "model-profile", path)
    return Profile(
        name=document["name"],
        tokenizer=_tokenizer_source(document["tokenizer"], path),
        fingerprint=document["fingerprint"],
        max_model_len=document["max_model_len"],
        rebuild=document.get("rebuild"),
        config=document["config"],
        path=path,
        borrows_tokenizer=document.get("borrows_tokenizer", False),
        image_processor=document.get("image_processor"),
        weights=_weights_in(document, path),
        checkpoint_bytes=document.get("checkpoint_bytes"),
    )


def _weights_in(document: Document, path: Path) -> Weights | None:
    """Return a profile's weights, unless its config has changed since they were counted."""
    if "weights" not in document:
        return None
    weights = convert_document(document["weights"], Weights, f"{path}: weights")
    return weights if weights.config_hash in (None, config_hash(document["config"])) else None


def _tokenizer_source(stated: str, profile: Path) -> str:
    """Return the folder that a profile's `tokenizer` names, or the value itself if there is none."""
    # `kvconform profile` cannot know where its output is saved, so the path may start from a higher folder.
    starts = [profile.parent, *profile.resolve().parents] if stated.startswith(".") else [profile.parent]
    folders = (start / user_path(stated) for start in starts)
    return next((str(folder) for folder in folders if folder.is_dir()), stated)
