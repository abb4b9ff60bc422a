"""Answers kvconform's questions about a deployment from a release's code, without starting an engine."""

import os
import traceback
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from . import protocol, releases
from .arguments import engine_config
from .config import worker_config
from .hooks import describe_error
from .protocol import Answer, AskUtilization, ModelTensor, Question


def answer(argv: list[str], question: Question) -> NoReturn:
    """Answer one question about the `vllm serve` command in `argv`, and end this process."""
    try:
        if isinstance(question, AskUtilization):
            result = Answer(utilization=_utilization(argv, question.extensible_cache))
        else:
            result = Answer(tensors=_tensors(argv))
    except (Exception, SystemExit) as error:  # The parser exits on a flag that it rejects.
        traceback.print_exception(error)
        result = Answer(problem=describe_error(error))
    protocol.write(Path(protocol.ANSWER_FILE), result)
    os._exit(0)  # A normal exit would wait for threads that importing a KV connector started.


def _utilization(argv: list[str], extensible_cache: bool | None) -> float:
    """Return the --gpu-memory-utilization that the release's config resolves to on a GPU."""
    from vllm.platforms import PlatformEnum, current_platform

    gpu = PlatformEnum.CUDA if worker_config().compute_capability else PlatformEnum.ROCM
    settings = {} if extensible_cache is None else {"enable_extensible_kv_cache": extensible_cache}
    # Build a config first so that its imports are done. Once the platform claims to be a GPU, those imports
    # would look for GPU kernels.
    engine_config(argv)
    # The device type ("cuda" on ROCm too) decides where a KV connector keeps its buffer by default.
    as_a_gpu = mock.patch.multiple(type(current_platform), _enum=gpu, device_type="cuda")
    with as_a_gpu, releases.without_an_imex_channel():
        return releases.resolved_utilization(engine_config(argv, **settings).cache_config)


def _tensors(argv: list[str]) -> list[ModelTensor]:
    """List the parameters of the model that the release builds, in 16 bits, on the meta device."""
    from vllm.model_executor.model_loader.utils import configure_quant_config

    from .model import build_model

    config = engine_config(argv)
    quantization = config.quant_config
    model = build_model(config)
    if quantization:
        configure_quant_config(quantization, type(model))
    tensors = []
    for name, parameter in model.named_parameters():
        path, _, parameter_name = name.rpartition(".")
        is_matrix = parameter.dim() > 1 and "bias" not in parameter_name
        is_quantized = is_matrix and _is_quantized(model.get_submodule(path), path, quantization, config)
        tensors.append(ModelTensor(name, tuple(parameter.shape), is_quantized))
    return tensors


def _is_quantized(layer: Any, path: str, quantization: Any, config: Any) -> bool:
    """Return whether the checkpoint's quantization applies to a layer.

    If the checkpoint is not quantized, return whether the layer could be, which excludes embeddings.
    """
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    if getattr(layer, "quant_method", None) is None or isinstance(layer, VocabParallelEmbedding):
        return False
    if not quantization:
        return True
    try:
        with set_current_vllm_config(config):
            method = quantization.get_quant_method(layer, getattr(layer, "prefix", path))
    except Exception:  # Only a quantized layer looks for GPU kernels.
        return True
    return method is not None and "Unquantized" not in type(method).__name__
