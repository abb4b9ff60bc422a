"""Counts the weights of a profile that states none, by having vLLM build the model on the meta device."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec

from kvconform.deployments.deployment import Deployment
from kvconform.engines.choice import EngineChoice
from kvconform.engines.vllm.launch import STANDALONE_TIMEOUT_S, Launcher
from kvconform.errors import InputError
from kvconform.models.profiles import Profile
from kvconform.models.tokenizer import Tokenizer
from kvconform.models.weights import Tensor, Weights, config_hash, scale_to_checkpoint, sum_weights
from kvconform.releases import GPU_FREE_MODELS_SINCE, TESTED_VLLM, has_reached
from kvconform.support.directories import build_once, cache_dir
from kvconform.support.documents import Document
from kvconform.support.progress import say
from kvconform.support.scratch import scratch_folder
from kvconform.weightless.protocol import AskTensors

_FILE = "weights.json"


def with_weights(profile: Profile, tokenizer: Tokenizer | None, launcher: Launcher | None = None) -> Profile:
    """Return the profile with its weights, counted by `launcher`'s release if that can build the model.

    The first count for a config is kept on disk, so that both sides of a gate have the same step times.
    """
    if profile.weights:
        return profile

    def count(folder: Path) -> None:
        (folder / _FILE).write_bytes(
            msgspec.json.encode(_count_with_any_release(profile, tokenizer, launcher))
        )

    folder = build_once(cache_dir("weights", f"v1-{config_hash(profile.config)}"), count)
    weights = msgspec.json.decode((folder / _FILE).read_bytes(), type=Weights)
    return replace(profile, weights=scale_to_checkpoint(weights, profile.checkpoint_bytes))


def _count_with_any_release(
    profile: Profile, tokenizer: Tokenizer | None, launcher: Launcher | None
) -> Weights:
    """Count the weights with `launcher`'s release, or else with the newest release that kvconform knows."""
    newest = EngineChoice(TESTED_VLLM[-1])
    if launcher and has_reached(launcher.runtime.vllm, GPU_FREE_MODELS_SINCE):
        try:
            return count_weights(profile, tokenizer, launcher)
        except InputError:
            if launcher.runtime.vllm == newest.vllm:
                raise
    say(f"Counting the weights of {profile.name} with vLLM {newest.vllm}, because its profile has none.")
    with (
        scratch_folder() as workspace,
        closing(Launcher(newest.runtime(workspace, STANDALONE_TIMEOUT_S))) as newest_launcher,
    ):
        return count_weights(profile, tokenizer, newest_launcher)


def count_weights(profile: Profile, tokenizer: Tokenizer | None, launcher: Launcher) -> Weights:
    """Have a release build the model, and add up its parameters."""
    problem = None
    for deployment in _ways_to_build(profile):
        with ExitStack() as stack:
            answer = launcher.ask(launcher.prepare_launch(deployment, tokenizer, stack), AskTensors())
        tensors = [
            Tensor(tensor.name, tensor.shape, needs_quantizing=tensor.needs_quantizing)
            for tensor in answer.tensors
        ]
        if weights := sum_weights(tensors, profile.config):
            return weights
        problem = answer.problem or "its parameters are not those of a language model"
    raise InputError(
        f"the size of {profile.name}'s weights is unknown, because vLLM {launcher.runtime.vllm} cannot build "
        f"the model without a GPU ({problem}). Run `kvconform profile` on its hub name or on the folder with "
        "its safetensors files, and use that profile."
    )


def _ways_to_build(profile: Profile) -> Iterator[Deployment]:
    """Yield deployments to try: the whole model first, then without what may need a GPU or more files."""
    profiles = [profile]
    if (plain := _without_quantization(profile.config)) != profile.config:
        profiles.append(replace(profile, name=f"{profile.name}-unquantized", config=plain))
    for variant in profiles:
        if "vision_config" in variant.config:
            yield Deployment(variant, takes_images=True)
        yield Deployment(variant)


def _without_quantization(config: Document) -> Document:
    return {
        key: _without_quantization(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }
