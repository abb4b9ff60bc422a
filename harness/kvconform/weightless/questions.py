"""What kvconform asks a release about a deployment without starting it."""

import os
import traceback
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from . import protocol, releases
from .arguments import engine_config
from .config import worker_config
from .hooks import described
from .protocol import Answer, AskUtilization, ModelTensor, Question


def answer(words: list[str], question: Question) -> NoReturn:
    """Answer one question about the `vllm serve` command in `words`, and end this process."""
    try:
        if isinstance(question, AskUtilization):
            found = Answer(utilization=_utilization(words, question.extensible_cache))
        else:
            found = Answer(tensors=_tensors(words))
    except (Exception, SystemExit) as error:  # the parser exits on a flag that it refuses
        traceback.print_exception(error)
        found = Answer(problem=described(error))
    protocol.write(Path(protocol.ANSWER_FILE), found)
    os._exit(0)  # an ordinary exit would wait for the threads of a connector's imports


def _utilization(words: list[str], extensible_cache: bool | None) -> float:
    """Return the --gpu-memory-utilization that the release's config resolves to on a GPU."""
    from vllm.platforms import PlatformEnum, current_platform

    gpu = PlatformEnum.CUDA if worker_config().compute_capability else PlatformEnum.ROCM
    settings = {} if extensible_cache is None else {"enable_extensible_kv_cache": extensible_cache}
    # The first config imports all that it needs. Told of a GPU, those imports would look for its kernels.
    engine_config(words)
    # The device type, which is also ROCm's, decides where a connector has its buffer by default.
    as_a_gpu = mock.patch.multiple(type(current_platform), _enum=gpu, device_type="cuda")
    with as_a_gpu, releases.without_an_imex_channel():
        return releases.resolved_utilization(engine_config(words, **settings).cache_config)


def _tensors(words: list[str]) -> list[ModelTensor]:
    """List the parameters of the model that the release builds, in 16 bits, on the meta device."""
    from vllm.model_executor.model_loader.utils import configure_quant_config

    from .model import build_model

    config = engine_config(words)
    quantization = config.quant_config
    model = build_model(config)
    if quantization:
        configure_quant_config(quantization, type(model))
    tensors = []
    for name, parameter in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        is_matrix = parameter.dim() > 1 and "bias" not in own_name
        is_quantized = is_matrix and _is_quantized(model.get_submodule(path), path, quantization, config)
        tensors.append(ModelTensor(name, tuple(parameter.shape), is_quantized))
    return tensors


def _is_quantized(layer: Any, path: str, quantization: Any, config: Any) -> bool:
    """Ask the checkpoint's quantization about a layer. Without one, any but an embedding could be."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    if getattr(layer, "quant_method", None) is None or isinstance(layer, VocabParallelEmbedding):
        return False
    if not quantization:
        return True
    try:
        with set_current_vllm_config(config):
            method = quantization.get_quant_method(layer, getattr(layer, "prefix", path))
    except Exception:  # only a quantized layer looks for the GPU's kernels
        return True
    return method is not None and "Unquantized" not in type(method).__name__
