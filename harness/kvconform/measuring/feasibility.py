"""Finds the points of a sweep that cannot run, or that no real server could, before any engine starts."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from kvconform.cases.case import Case
from kvconform.cases.workload import Workload, load_source_workload, with_load_applied
from kvconform.deployments.capacity import GIB, weight_bytes_per_gpu
from kvconform.deployments.deployment import MEMORY_FLAG, QUANTIZATION_FLAG, SIZE_FLAGS, TP_FLAG, Deployment
from kvconform.deployments.features import RANKS_FLAG, has_nixl
from kvconform.errors import InputError, UnavailableError
from kvconform.flags.parsing import SPECULATION_FLAG, last_flag, parse_size_flag
from kvconform.measuring.suite import Suite
from kvconform.models import shape
from kvconform.releases import is_newer_than_known_rules, vllm_rules
from kvconform.support.wording import count_text

_MEMORY_FLAGS = {MEMORY_FLAG, TP_FLAG, RANKS_FLAG, QUANTIZATION_FLAG}


def impossible_points(suite: Suite, cases: Iterable[Case], counts_gpus: bool) -> dict[Case, str]:
    """Return why each impossible case is impossible.

    With `counts_gpus`, the result will be taken as a number of GPUs, so every case must fit their memory.
    Otherwise that is checked only where --vary changes the weights on each GPU or the cache's bytes.
    """
    reasons = {}
    sources: dict[str, Workload] = {}
    for case in cases:
        try:
            served = as_served_before_start(suite, case)
            _require_in_each_pool(served, partial(_require_gpus, case, counts_gpus))
            if case.variation:
                longest = _longest_varied_request(suite, case, sources)
                _require_in_each_pool(served, partial(_require_cache_for, longest))
        except UnavailableError:
            continue  # The run skips a case whose public trace is absent, and says so.
        except InputError as error:
            reasons[case] = str(error).removeprefix(f"{case.path}: ")
    return reasons


def as_served_before_start(suite: Suite, case: Case) -> Deployment:
    """Return a case's deployment with its final flags, as far as they are known without an engine."""
    # A cache size that follows from the weights is unknown until an engine has counted them.
    deployment = case.deployment
    if not case.profile.weights:
        deployment = deployment.for_each_pool(lambda pool: replace(pool, cache=None))
    vllm = suite.releases[0]
    served = suite.as_served(deployment, varied_settings=case.varied_flags)
    return served.for_each_pool(partial(_with_default_block_size, vllm))


def _with_default_block_size(vllm: str | None, served: Deployment) -> Deployment:
    has_known_blocks = shape.is_plain_attention(served.profile.config) and not served.gpu.is_amd
    if vllm and has_known_blocks and not (served.block_size or is_newer_than_known_rules(vllm)):
        return replace(served, block_size=vllm_rules(vllm).default_block_size)
    return served


def _require_in_each_pool(served: Deployment, require: Callable[[Deployment], None]) -> None:
    require(served)
    if served.decode:
        try:
            require(served.decode)
        except InputError as error:
            raise InputError(f"in the decode pool, {error}") from None


def _require_gpus(case: Case, counts_gpus: bool, served: Deployment) -> None:
    if TP_FLAG in case.varied_flags:
        _require_divisible_heads(served)
    if counts_gpus or _MEMORY_FLAGS.intersection(case.varied_flags):
        _require_gpu_memory(served, counts_gpus)


def _require_divisible_heads(served: Deployment) -> None:
    config = served.profile.config
    if not shape.splits_over(config, served.gpus):
        heads = shape.text_model(config)["num_attention_heads"]
        sizes = [str(size) for size in range(1, heads + 1) if shape.splits_over(config, size)]
        raise InputError(
            f"the attention heads of {served.profile.name} cannot be divided among {served.gpus} GPUs. "
            f"Choose {TP_FLAG} from {', '.join(sizes)}."
        )


def _has_uniform_kv(served: Deployment) -> bool:
    """Return whether every token takes the same KV memory, so that sizes in tokens need no engine."""
    return not (
        shape.non_full_attention_kind(served.profile.config) or last_flag(served.flags, SPECULATION_FLAG)
    )


def _cache_tokens(served: Deployment) -> int | None:
    """Return the most tokens that the GPU's cache can hold, or None if only the release can tell."""
    if not _has_uniform_kv(served):
        return None
    if not served.num_blocks:
        return served.cache_tokens
    return served.block_size and served.num_blocks * served.block_size * served.context_shards


def _require_gpu_memory(served: Deployment, needs_a_size: bool) -> None:
    """Raise `InputError` if the weights and the KV cache are more than a GPU's whole memory."""
    if not served.profile.weights or last_flag(served.flags, "--cpu-offload-gb"):
        return
    if served.num_blocks:
        cache_bytes = (_cache_tokens(served) or 0) * served.bytes_per_token_per_gpu
    elif size_flag := last_flag(served.flags, MEMORY_FLAG):
        cache_bytes = parse_size_flag(size_flag, 2**63) or 0
    elif needs_a_size:
        raise InputError(
            "the case gives no size for the KV cache, on which the number of GPUs depends. "
            f"Give it {MEMORY_FLAG}, or `engine: {{cache: guess}}`."
        )
    else:
        cache_bytes = 0
    weight_bytes = weight_bytes_per_gpu(served, served.gpus)
    if weight_bytes + cache_bytes > served.gpu.memory_gib * GIB:
        cache = f" and {cache_bytes / GIB:,.1f} GiB of KV cache" if cache_bytes else ""
        raise InputError(
            f"at TP {served.gpus}, {weight_bytes / GIB:,.1f} GiB of weights{cache} do not fit in the "
            f"{served.gpu.memory_gib:g} GiB of one {served.gpu.name}. "
            "Use more GPUs for each replica or a smaller cache, or name your GPU with --hardware."
        )


def _longest_varied_request(suite: Suite, case: Case, sources: dict[str, Workload]) -> int:
    """Return the tokens of a point's longest request, or raise `InputError` if its requests cannot be built.

    `sources` keeps the last source that was read, because most points of a sweep have the same one.
    """
    assert case.load
    deployment = case.deployment
    if case.load.prefill_replicas and not (deployment.connector and has_nixl(deployment.connector)):
        raise InputError("the case has no prefill pool to vary. Give it a load.prefill_replicas.")
    key = repr([case.varied_from, deployment.longest_request, deployment.rendering, deployment.served_names])
    if key not in sources:
        sources.clear()
        sources[key] = load_source_workload(case, suite.access, partial(suite.tokenizer, case.profile))
    trace = with_load_applied(sources[key], case).trace
    return int((trace.input_lengths + trace.output_lengths).max())


def _require_cache_for(longest: int, served: Deployment) -> None:
    """Raise `InputError` if the KV cache is too small for vLLM to start, or for `longest` tokens."""
    if not (capacity := _cache_tokens(served)):
        return
    length_flag = last_flag(served.flags, SIZE_FLAGS["max_model_len"])
    # Without a stated length, kvconform fits the length to a number of blocks, but not to a size in bytes.
    has_fixed_length = bool(served.max_model_len) or not (served.num_blocks or length_flag)
    if has_fixed_length and capacity < served.longest_request:
        raise InputError(
            f"the KV cache holds {count_text(capacity, 'token')}, and vLLM starts only if it holds "
            f"one request of the maximum length, {served.longest_request:,}. "
            "Use a larger cache, or a lower --max-model-len."
        )
    if capacity < longest:
        raise InputError(
            f"the KV cache holds {count_text(capacity, 'token')}, and the longest request has {longest:,}. "
            "Use a larger cache, or set engine.max_model_len with `over_length: drop`."
        )
