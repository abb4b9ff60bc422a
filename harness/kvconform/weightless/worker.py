"""The weightless worker, which asks for the real model's KV cache but computes nothing.

It generates one constant token, or plays back a logged reply.
"""

import math
from typing import Any

from vllm.logger import init_logger
from vllm.v1 import outputs
from vllm.v1.worker import worker_base

from . import mamba, model, observer, pipeline, placeholder_model, releases, shadow
from .config import worker_config
from .hooks import describe_error, hook
from .protocol import KvCacheGroup
from .report import describe_group, write_report
from .scheduler_output import OracleGuard
from .sequences import RunningSequences, ScheduledChunk
from .transfers.connector_worker import EngineBlocks

logger = init_logger("vllm.kvconform")


class _PendingOutput(outputs.AsyncModelRunnerOutput):
    """A step's output, wrapped as an asynchronous result like a GPU worker's.

    Given a finished result, older releases would not schedule a step ahead.
    """

    def __init__(self, output: Any) -> None:
        self._output = output

    def get_output(self) -> Any:
        return self._output

    def get_kv_connector_output(self) -> Any:
        return self._output.kv_connector_output


class WeightlessWorker(worker_base.WorkerBase):
    """A vLLM worker without weights, which checks the shadow KV and runs the KV connector at each step."""

    def init_device(self) -> None:
        self.weightless_config = worker_config()
        self.observer = (
            observer.next_observers.pop() if observer.next_observers else observer.WorkerObserver()
        )
        self.observer.worker = self
        self.sequences = RunningSequences(self.observer.reply_to)
        self.is_built = False
        self.build_error: str | None = None
        self.transfer: Any = None
        self.shadow_kv: Any = None
        self.guard: OracleGuard | None = None
        self.invalid_blocks: set[int] = set()
        self.output: Any = None
        self.chunks: list[ScheduledChunk] = []
        if self.parallel_config.pipeline_parallel_size > 1:
            pipeline.answer_for_each_stage()

    def load_model(self, **_: Any) -> None:
        is_plain = not self.speculative_config and self.parallel_config.pipeline_parallel_size == 1
        if self.weightless_config.may_use_placeholder and is_plain:
            with hook("the model is built"):
                self._build()
            if not self.is_built:
                self.vllm_config.compilation_config.static_forward_context.clear()
        else:
            self._build()
        if not self.is_built:
            placeholder_model.pick_block_size(self.cache_config)

    def _build(self) -> None:
        try:
            model.build_model(self.vllm_config)
        except Exception as error:
            self.build_error = describe_error(error)
            logger.warning("kvconform cannot build the model", exc_info=True)
            raise RuntimeError(f"the model cannot be built without a GPU ({self.build_error})") from error
        self.is_built = True

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def get_kv_cache_spec(self) -> dict[str, Any]:
        if self.is_built:
            self.specs = model.collect_kv_specs(self.vllm_config, "get_kv_cache_spec")
        else:
            self.specs = placeholder_model.kv_cache_spec(self.cache_config.block_size)
        return self.specs

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Return each layer's KV config. The newest releases call this instead of `get_kv_cache_spec`."""
        if self.is_built:
            configs = model.collect_kv_specs(self.vllm_config, "get_kv_cache_layer_configs")
        else:
            configs = placeholder_model.kv_cache_layer_configs(self.cache_config.block_size)
        self.specs = {layer: config.spec for layer, config in configs.items()}
        return configs

    def get_supported_kv_cache_layouts(self) -> Any:
        return super().get_supported_kv_cache_layouts() if self.is_built else ["LBHNC"]

    def determine_available_memory(self) -> int:
        """Return the bytes that the KV cache should have. Any size fits, because nothing is allocated."""
        cache = self.cache_config
        if self.is_built and cache.kv_cache_memory_bytes:
            return int(cache.kv_cache_memory_bytes)
        tokens = max(
            self.weightless_config.kv_tokens, (cache.num_gpu_blocks_override or 0) * cache.block_size
        )
        return max(
            sum(spec.page_size_bytes * -(-tokens // spec.block_size) for spec in specs.values())
            for specs in pipeline.layers_by_stage(self.specs, self.vllm_config)
        )

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.groups = groups = [describe_group(group) for group in kv_cache_config.kv_cache_groups]
        if any(group.kind == "mamba" for group in groups):
            mamba.confirm_hooks(self.vllm_config.compilation_config.static_forward_context)
        if not (unsupported := shadow.unsupported_feature(self.vllm_config, groups)):
            self.shadow_kv = shadow.ShadowKv(
                groups, kv_cache_config.num_blocks, self.weightless_config.output_token, self.observer
            )
        self.guard = (
            OracleGuard(self.shadow_kv.run, shadow.TRACKED_FIELDS, self.observer) if self.shadow_kv else None
        )
        if self.vllm_config.kv_transfer_config is not None:
            self._connect(kv_cache_config, groups)
        connector_workers = self.transfer.workers if self.transfer else []
        capacities = [worker.capacity for worker in connector_workers if worker.capacity]
        write_report(
            self.vllm_config,
            groups,
            build_error=self.build_error,
            unsupported=unsupported,
            connector_package=self.transfer.package if self.transfer else None,
            tier_capacity=max(capacities, key=math.prod, default=None),
        )

    def _connect(self, kv_cache_config: Any, groups: list[KvCacheGroup]) -> None:
        """Create the worker side of the KV connector."""
        from .transfers.runner import ConnectorRunner

        block_bytes = [group.bytes_per_block or 0 for group in groups]
        if not self.is_built and self.vllm_config.kv_transfer_config.kv_connector == "LMCacheMPConnector":
            block_bytes = [self.weightless_config.token_bytes * self.cache_config.block_size]
        elif not self.is_built:
            placeholder_model.scale_cpu_tier(self.vllm_config, block_bytes[0])
        engine_blocks = EngineBlocks(
            self.shadow_kv.slots if self.shadow_kv else None, self.observer, block_bytes
        )
        self.transfer = self.observer.transfer = ConnectorRunner(
            self.vllm_config, kv_cache_config, engine_blocks
        )

    def compile_or_warm_up_model(self) -> Any:
        return releases.zero_compilation_time()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """Ignore a call that only a worker with weights has to act on."""

    initialize_cache = reset_encoder_cache = reset_mm_cache = _do_nothing
    get_kv_connector_handshake_metadata = notify_kv_cache_ready = execute_dummy_batch = _do_nothing

    def add_lora(self, adapter: Any) -> bool:
        """Report success without loading the adapter, because only the scheduler needs it for caching."""
        return True

    remove_lora = add_lora

    def execute_model(self, scheduler_output: Any) -> Any:
        chunks = self.sequences.apply_step(scheduler_output, self.observer.draft_acceptance)
        connector_output = self._compute(scheduler_output, chunks)
        self.observer.on_step(scheduler_output, chunks)
        self.chunks = chunks
        request_ids = list(scheduler_output.num_scheduled_tokens)
        token = self.weightless_config.output_token
        samples = [chunk.sequence.latest_output(chunk.output, token) for chunk in chunks]
        self.output = releases.make_step_output(
            samples,
            req_ids=request_ids,
            req_id_to_index={request_id: index for index, request_id in enumerate(request_ids)},
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=[],
            kv_connector_output=connector_output,
        )
        # If sampling is a separate call, the engine makes it only after a step that ran a request.
        return None if request_ids and releases.has_separate_sampling_call() else self.output

    def skip_steps(self, steps: int, steps_in_flight: int) -> list[list[int]]:
        """Advance the requests of the last step by `steps` more such steps, and return their new tokens.

        If the scheduler has not handled the last step's output yet, that output gets the newest tokens.
        """
        outputs = []
        for chunk, sampled in zip(self.chunks, self.output.sampled_token_ids, strict=True):
            count = steps * chunk.output
            chunk.sequence.skip(count)
            in_flight = steps_in_flight * chunk.output
            tokens = chunk.sequence.latest_output(count + in_flight, self.weightless_config.output_token)
            if in_flight:
                sampled[:] = tokens[count:]
            outputs.append(tokens[:count])
        # A request whose last token is in flight gets no further step in which to write its KV.
        ended = [
            chunk.sequence.last_skipped_chunk() for chunk in self.chunks if chunk.sequence.has_all_output
        ]
        if ended and self.guard and self.observer.follows_kv:
            self.guard.attempt(self.shadow_kv.run, None, ended)
        return outputs

    def _compute(self, scheduler_output: Any, chunks: list[ScheduledChunk]) -> Any:
        """Run the shadow KV and the KV connector in a GPU worker's order. Return the connector's output."""
        guard = self.guard if self.observer.follows_kv else None
        transfer = self.transfer
        if transfer:
            transfer.handle_preemptions(scheduler_output)
        if guard:
            guard.attempt(self.shadow_kv.prepare, scheduler_output)
        # With async scheduling, the next step is scheduled before the scheduler learns of a failed fetch, so
        # the previous step's invalid blocks also count.
        previously_invalid = self.invalid_blocks
        self.invalid_blocks = transfer.fetch(scheduler_output) if transfer else set()
        if guard:
            guard.attempt(self.shadow_kv.exempt, previously_invalid | self.invalid_blocks, chunks)
            guard.run(scheduler_output, chunks)
        return transfer.store(scheduler_output, self.invalid_blocks) if transfer else None

    def sample_tokens(self, grammar_output: Any) -> Any:
        runs_ahead = (self.is_built or self.transfer) and self.scheduler_config.async_scheduling
        return _PendingOutput(self.output) if runs_ahead else self.output

    def take_draft_token_ids(self) -> Any:
        if not self.speculative_config:
            return None
        count = self.speculative_config.num_speculative_tokens
        sampled = [chunk.sequence.name for chunk in self.chunks if chunk.output]
        return outputs.DraftTokenIds(
            sampled, [[self.weightless_config.output_token] * count for _ in sampled]
        )

    def shutdown(self) -> None:
        if transfer := getattr(self, "transfer", None):
            for connector in transfer.ranks:
                connector.shutdown()
