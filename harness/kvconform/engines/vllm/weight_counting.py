"""Counting the weights of a profile that states none, in the model that vLLM builds on the meta device."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.deployments.deployment import Deployment
from kvconform.engines.choice import EngineChoice
from kvconform.engines.vllm.launch import LONE_TIMEOUT_S, Launcher
from kvconform.errors import InputError
from kvconform.models.profiles import Profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.models.weights import Tensor, Weights, config_hash, scaled_to_the_checkpoint, weights_in
from kvconform.releases import GATED_VLLM, MODELS_BUILD_WITHOUT_A_GPU, has_reached
from kvconform.support.directories import build_once, cache_dir
from kvconform.support.documents import Document
from kvconform.support.progress import say
from kvconform.support.scratch import scratch_folder
from kvconform.weightless.protocol import AskTensors

_FILE = "weights.json"


def with_weights(profile: Profile, tokenizer: Tokenizer | None, launcher: Launcher | None = None) -> Profile:
    """Return the profile with its weights. `launcher` is of the release to ask first.

    The first count for a config is kept on disk, so that both sides of a gate have the same step times.
    """
    if profile.weights:
        return profile

    def count(folder: Path) -> None:
        (folder / _FILE).write_bytes(msgspec.json.encode(_counted_by_any(profile, tokenizer, launcher)))

    folder = build_once(cache_dir("weights", f"v1-{config_hash(profile.config)}"), count)
    weights = msgspec.json.decode((folder / _FILE).read_bytes(), type=Weights)
    return replace(profile, weights=scaled_to_the_checkpoint(weights, profile.checkpoint_bytes))


def _counted_by_any(profile: Profile, tokenizer: Tokenizer | None, launcher: Launcher | None) -> Weights:
    newest = EngineChoice(GATED_VLLM[-1])
    if launcher and has_reached(launcher.runtime.vllm, MODELS_BUILD_WITHOUT_A_GPU):
        try:
            return counted_weights(profile, tokenizer, launcher)
        except InputError:
            if launcher.runtime.vllm == newest.vllm:
                raise
    say(f"Counting the weights of {profile.name} with vLLM {newest.vllm}, because its profile has none.")
    with scratch_folder() as workspace, closing(Launcher(newest.runtime(workspace, LONE_TIMEOUT_S))) as own:
        return counted_weights(profile, tokenizer, own)


def counted_weights(profile: Profile, tokenizer: Tokenizer | None, launcher: Launcher) -> Weights:
    """Have a release build the model, and add up its parameters."""
    problem = None
    for deployment in _ways_to_build(profile):
        with ExitStack() as stack:
            answer = launcher.ask(launcher.job(deployment, tokenizer, stack), AskTensors())
        tensors = [
            Tensor(one.name, one.shape, needs_quantizing=one.needs_quantizing) for one in answer.tensors
        ]
        if weights := weights_in(tensors, profile.config):
            return weights
        problem = answer.problem or "its parameters are not those of a language model"
    raise InputError(
        f"the size of {profile.name}'s weights is unknown, because vLLM {launcher.runtime.vllm} cannot build "
        f"the model without a GPU ({problem}). Run `kvconform profile` on its hub name or on the folder with "
        "its safetensors files, and use that profile."
    )


def _ways_to_build(profile: Profile) -> Iterator[Deployment]:
    """Yield the whole model first, and then the model without what may need a GPU or further files."""
    profiles = [profile]
    if (plain := _without_quantization(profile.config)) != profile.config:
        profiles.append(replace(profile, name=f"{profile.name}-unquantized", config=plain))
    for one in profiles:
        if "vision_config" in one.config:
            yield Deployment(one, takes_images=True)
        yield Deployment(one)


def _without_quantization(config: Document) -> Document:
    return {
        key: _without_quantization(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }
