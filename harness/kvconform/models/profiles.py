"""A model profile: where its tokenizer is, what that must hash to, and the model's shape."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import to_builtins

from kvconform.errors import InputError
from kvconform.models import shape
from kvconform.models.weights import Weights, config_hash
from kvconform.support.directories import FIXTURES
from kvconform.support.documents import Document, converted, suggestion, validated
from kvconform.support.files import user_path
from kvconform.support.yaml_files import read_yaml

PROFILE_SUFFIX = ".profile.yaml"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
MODELOPT_FILE = "hf_quant_config.json"
DEFAULT_MAX_MODEL_LEN = 40_960


@dataclass(frozen=True)
class Profile:
    name: str
    tokenizer: str
    """A hub name or a folder."""
    fingerprint: str
    max_model_len: int
    rebuild: str | None
    config: Document = field(compare=False, repr=False)
    """The model's config.json."""
    path: Path | None = field(default=None, compare=False, repr=False)
    """The file that it was read from."""
    borrows_tokenizer: bool = False
    """Its own is out of reach, so only a weightless server can serve it."""
    image_processor: Document | None = field(default=None, compare=False, repr=False)
    """The model's preprocessor_config.json."""
    weights: Weights | None = field(default=None, compare=False, repr=False)
    """None until they are counted, which only a load and a guessed cache size need."""
    checkpoint_bytes: int | None = field(default=None, compare=False, repr=False)
    """The total in the checkpoint's safetensors index, for weights that are yet to be counted."""

    def as_document(self, saved_in: Path) -> Document:
        """For a profile file in the folder `saved_in`."""
        is_folder = Path(self.tokenizer).is_absolute()
        document = {
            "version": 1,
            "name": self.name,
            "tokenizer": _portable(Path(self.tokenizer), saved_in) if is_folder else self.tokenizer,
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


def _portable(folder: Path, saved_in: Path) -> str:
    """Relative, so that a repository can move. A folder in another tree, such as /models, stays behind."""
    folder, saved_in = (Path(os.path.abspath(path)) for path in (folder, saved_in))  # noqa: PTH100
    if os.path.commonpath([folder, saved_in]) == folder.anchor:
        return str(folder)
    relative = os.path.relpath(folder, saved_in)
    return relative if relative.startswith("..") else f"./{relative}"


def built_in_profiles() -> dict[str, Path]:
    files = sorted((FIXTURES / "models").glob(f"*{PROFILE_SUFFIX}"))
    return {path.name.removesuffix(PROFILE_SUFFIX): path for path in files}


def is_profile(name: str) -> bool:
    return name in built_in_profiles() or name.endswith(PROFILE_SUFFIX)


def load_profile(name: str, relative_to: Path = Path()) -> Profile:
    """A built-in profile by its name, or the user's own by its file."""
    known = built_in_profiles()
    if not is_profile(name):
        raise InputError(
            f"unknown model profile {name!r}. {suggestion(name, list(known))} "
            f"For a model of your own, name a *{PROFILE_SUFFIX} file; `kvconform profile` writes one."
        )
    path = known.get(name) or relative_to / user_path(name)
    return _read_profile(path.absolute(), path.stat().st_mtime_ns if path.exists() else 0)


def profile_for(tokenizer: str) -> Profile | None:
    """The profile that a tokenizer's name stands for. A built-in one also goes by its hub name."""
    if is_profile(tokenizer):
        return load_profile(tokenizer)
    known = () if Path(tokenizer).is_dir() else map(load_profile, built_in_profiles())
    return next(
        (profile for profile in known if profile.tokenizer == tokenizer and not profile.borrows_tokenizer),
        None,
    )


@functools.cache
def _read_profile(path: Path, _modified: int) -> Profile:
    # transformers refuses 7 where a config has 7.0.
    document = validated(read_yaml(path, keeps_floats="config"), "model-profile", path)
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
    """Return a profile's weights, unless they were counted for another config than it now has."""
    if "weights" not in document:
        return None
    weights = converted(document["weights"], Weights, f"{path}: weights")
    return weights if weights.config_hash in (None, config_hash(document["config"])) else None


def _tokenizer_source(stated: str, profile: Path) -> str:
    # `kvconform profile` cannot know where its output is saved, so its path is from a folder further up.
    starts = [profile.parent, *profile.resolve().parents] if stated.startswith(".") else [profile.parent]
    folders = (start / user_path(stated) for start in starts)
    return next((str(folder) for folder in folders if folder.is_dir()), stated)
