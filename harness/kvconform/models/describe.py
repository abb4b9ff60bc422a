"""A profile for a model that has none yet."""

import re
from pathlib import Path

from kvconform.errors import InputError
from kvconform.models.profiles import DEFAULT_MAX_MODEL_LEN, Profile
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support.documents import read_json, validated
from kvconform.support.files import user_path


def describe_model(source: str, name: str | None, trust_remote_code: bool) -> Profile:
    """From a hub name, or a folder with the model's config.json and tokenizer."""
    tokenizer = load_tokenizer(source, trust_remote_code)
    if not (tokenizer.folder / "config.json").exists():
        raise InputError(f"{source}: it has no config.json, which a profile takes the model's shape from")
    config = read_json(tokenizer.folder / "config.json")
    if not isinstance(config, dict):
        raise InputError(f"{source}: its config.json is not a JSON object")
    config.pop("_name_or_path", None)  # a path on the machine that saved the model
    is_folder = user_path(source).is_dir()
    stem = tokenizer.folder.resolve().name if is_folder else source.rpartition("/")[2]
    profile = Profile(
        name=name or re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")[:64],
        tokenizer=str(tokenizer.folder) if is_folder else source,
        fingerprint=tokenizer.fingerprint,
        max_model_len=config.get("max_position_embeddings", DEFAULT_MAX_MODEL_LEN),
        rebuild=None,
        config=config,
    )
    validated(profile.as_document(Path()), "model-profile", source)
    return profile
