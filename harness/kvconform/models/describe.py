"""Builds a profile for a model that has none yet."""

import re
from dataclasses import replace
from pathlib import Path

from kvconform.errors import InputError
from kvconform.models.checkpoint import read_checkpoint
from kvconform.models.profiles import DEFAULT_MAX_MODEL_LEN, IMAGE_PROCESSOR_FILE, MODELOPT_FILE, Profile
from kvconform.models.shape import text_model
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support.documents import Document, read_json, validate_document
from kvconform.support.files import user_path


def describe_model(source: str, name: str | None, trust_remote_code: bool) -> Profile:
    """Return the profile of a model on the Hub, or of a folder with its config.json and tokenizer."""
    tokenizer = load_tokenizer(source, trust_remote_code)
    if not (tokenizer.folder / "config.json").exists():
        raise InputError(
            f"{source}: it has no config.json, which a profile needs for the model's shape. "
            "Name the model itself, not only its tokenizer."
        )
    config = _model_config(tokenizer.folder / "config.json")
    processor = tokenizer.folder / IMAGE_PROCESSOR_FILE
    is_folder = user_path(source).is_dir()
    stem = tokenizer.folder.resolve().name if is_folder else source.rpartition("/")[2]
    profile = Profile(
        name=name or re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")[:64],
        tokenizer=str(tokenizer.folder) if is_folder else source,
        fingerprint=tokenizer.fingerprint,
        max_model_len=_max_model_len(config),
        rebuild=None,
        config=config,
        image_processor=_read_config(processor) if processor.exists() else None,
    )
    validate_document(profile.as_document(Path()), "model-profile", source)
    checkpoint = read_checkpoint(source, config)
    return replace(profile, weights=checkpoint.weights, checkpoint_bytes=checkpoint.total_bytes)


def describe_config(path: Path) -> Profile:
    """Return a profile from a config.json alone. It has no tokenizer, so it only serves for a layout."""
    config = _model_config(path / "config.json" if path.is_dir() else path)
    profile = Profile("model", "none", "0" * 64, _max_model_len(config), None, config)
    validate_document(profile.as_document(Path()), "model-profile", path)
    return profile


def _model_config(path: Path) -> Document:
    """Read a config.json. As in vLLM, a ModelOpt checkpoint's quantization comes from the file beside it."""
    config = _read_config(path)
    modelopt_file = path.with_name(MODELOPT_FILE)
    return {"quantization_config": _read_config(modelopt_file)} | config if modelopt_file.exists() else config


def _read_config(path: Path) -> Document:
    config = read_json(path)
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a JSON object")
    for part in (config, *config.values()):
        if isinstance(part, dict):
            part.pop("_name_or_path", None)  # This is a path on the machine that saved the model.
    return config


def _max_model_len(config: Document) -> int:
    length: int = text_model(config).get("max_position_embeddings", DEFAULT_MAX_MODEL_LEN)
    return length
