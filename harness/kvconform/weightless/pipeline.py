"""Runs the stages of pipeline parallelism in one process, in which one worker answers for all of them."""

from typing import Any
from unittest import mock

from .hooks import hook

_CALLS_FOR_LAYERS = ("get_kv_cache_spec", "get_kv_cache_layer_configs")


def allow_one_process() -> None:
    """Let vLLM's check of the flags accept pipeline parallelism with the executor that kvconform uses."""
    from vllm.engine.arg_utils import EngineArgs

    if not (check := getattr(EngineArgs, "_check_feature_supported", None)):
        return

    def check_as_if_multiprocess(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        executor = "mp" if arguments.pipeline_parallel_size > 1 else arguments.distributed_executor_backend
        with mock.patch.object(arguments, "distributed_executor_backend", executor):
            return check(arguments, *args, **kwargs)

    EngineArgs._check_feature_supported = check_as_if_multiprocess


def layers_by_stage(layers: dict[str, Any], vllm_config: Any) -> list[dict[str, Any]]:
    """Divide a value for each layer among the stages, as the release does. Draft layers are in the last."""
    if (stages := vllm_config.parallel_config.pipeline_parallel_size) == 1:
        return [layers]
    from vllm.distributed.utils import get_pp_indices

    count = vllm_config.model_config.hf_text_config.num_hidden_layers
    later_starts = [get_pp_indices(count, stage, stages)[0] for stage in range(1, stages)]
    built = vllm_config.compilation_config.static_forward_context
    by_stage: list[dict[str, Any]] = [{} for _ in range(stages)]
    for name, value in layers.items():
        is_draft = getattr(built.get(name), "is_draft_layer", False)
        number = count if is_draft else int(next(filter(str.isdigit, name.split("."))))
        by_stage[sum(number >= start for start in later_starts)][name] = value
    return by_stage


@hook("each pipeline stage reports its own layers", changes_hits=True)
def answer_for_each_stage() -> None:
    """Give vLLM's planner the layers and the memory of each stage, so that it sizes the cache as on GPUs."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    call = getattr(UniProcExecutor.collective_rpc, "unpatched", UniProcExecutor.collective_rpc)

    def call_all_stages(executor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        answers = call(executor, method, *args, **kwargs)
        if method in _CALLS_FOR_LAYERS:
            return layers_by_stage(answers[0], executor.vllm_config)
        if method == "determine_available_memory":
            return answers * executor.vllm_config.parallel_config.pipeline_parallel_size
        return answers

    vars(call_all_stages)["unpatched"] = call
    UniProcExecutor.collective_rpc = call_all_stages
