"""A worker that needs the KV of the real model, and answers with one constant token or a logged reply."""

import math
from typing import Any

from vllm.logger import init_logger
from vllm.v1 import outputs
from vllm.v1.worker import worker_base

from . import mamba, model, observer, placeholder_model, releases, shadow
from .config import worker_config
from .hooks import described, hook
from .protocol import KvCacheGroup
from .report import describe_group, write_report
from .scheduler_output import OracleGuard
from .sequences import RunningSequences, ScheduledChunk
from .transfers.connector_worker import EngineBlocks

logger = init_logger("vllm.kvconform")


class _Pending(outputs.AsyncModelRunnerOutput):
    """As from a GPU. Given a finished result, older releases would not schedule a step ahead."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def get_output(self) -> Any:
        return self._output

    def get_kv_connector_output(self) -> Any:
        return self._output.kv_connector_output


class WeightlessWorker(worker_base.WorkerBase):
    def init_device(self) -> None:
        self.stands_for = worker_config()
        self.watcher = observer.waiting.pop() if observer.waiting else observer.WorkerObserver()
        self.sequences = RunningSequences(self.watcher.reply_to)
        self.is_built = False
        self.build_error: str | None = None
        self.transfer: Any = None
        self.kv: Any = None
        self.judge: OracleGuard | None = None
        self.invalid_blocks: set[int] = set()
        self.output: Any = None
        self.step: list[ScheduledChunk] = []

    def load_model(self, **_: Any) -> None:
        if self.stands_for.may_stand_in and not self.speculative_config:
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
            self.build_error = described(error)
            logger.warning("kvconform cannot build the model", exc_info=True)
            raise RuntimeError(f"the model cannot be built without a GPU ({self.build_error})") from error
        self.is_built = True

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def get_kv_cache_spec(self) -> dict[str, Any]:
        if self.is_built:
            self.specs = model.layer_needs(self.vllm_config, "get_kv_cache_spec")
        else:
            self.specs = placeholder_model.kv_cache_spec(self.cache_config.block_size)
        return self.specs

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Takes the place of get_kv_cache_spec in the newest releases."""
        if self.is_built:
            configs = model.layer_needs(self.vllm_config, "get_kv_cache_layer_configs")
        else:
            configs = placeholder_model.kv_cache_layer_configs(self.cache_config.block_size)
        self.specs = {layer: config.spec for layer, config in configs.items()}
        return configs

    def get_supported_kv_cache_layouts(self) -> Any:
        return super().get_supported_kv_cache_layouts() if self.is_built else ["LBHNC"]

    def determine_available_memory(self) -> int:
        """Nothing is allocated, so any size is free."""
        cache = self.cache_config
        if self.is_built and cache.kv_cache_memory_bytes:
            return int(cache.kv_cache_memory_bytes)
        tokens = max(self.stands_for.kv_tokens, (cache.num_gpu_blocks_override or 0) * cache.block_size)
        return sum(spec.page_size_bytes * -(-tokens // spec.block_size) for spec in self.specs.values())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        groups = [describe_group(group) for group in kv_cache_config.kv_cache_groups]
        if any(group.kind == "mamba" for group in groups):
            mamba.confirm_hooks(self.vllm_config.compilation_config.static_forward_context)
        if not (unfollowed := shadow.why_not_followed(self.vllm_config, groups)):
            self.kv = shadow.ShadowKv(
                groups, kv_cache_config.num_blocks, self.stands_for.output_token, self.watcher
            )
        self.judge = self.kv and OracleGuard(self.kv.run, shadow.FOLLOWED_FIELDS, self.watcher)
        if self.vllm_config.kv_transfer_config is not None:
            self._connect(kv_cache_config, groups)
        capacities = (
            [half.capacity for half in self.transfer.halves if half.capacity] if self.transfer else []
        )
        write_report(
            self.vllm_config,
            groups,
            build_error=self.build_error,
            unfollowed=unfollowed,
            connector_package=self.transfer.package if self.transfer else None,
            tier_capacity=max(capacities, key=math.prod, default=None),
        )

    def _connect(self, kv_cache_config: Any, groups: list[KvCacheGroup]) -> None:
        from .transfers.runner import ConnectorRunner

        sizes = [group.bytes_per_block or 0 for group in groups]
        if not self.is_built and self.vllm_config.kv_transfer_config.kv_connector == "LMCacheMPConnector":
            sizes = [self.stands_for.token_bytes * self.cache_config.block_size]
        elif not self.is_built:
            placeholder_model.scale_the_tier(self.vllm_config, sizes[0])
        pages = EngineBlocks(self.kv and self.kv.slots, self.watcher, sizes)
        self.transfer = self.watcher.transfer = ConnectorRunner(self.vllm_config, kv_cache_config, pages)

    def compile_or_warm_up_model(self) -> Any:
        return releases.no_compilation_time()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """What the engine asks of a worker that has weights."""

    initialize_cache = reset_encoder_cache = reset_mm_cache = _nothing
    get_kv_connector_handshake_metadata = notify_kv_cache_ready = execute_dummy_batch = _nothing

    def add_lora(self, adapter: Any) -> bool:
        """The cache knows an adapter only by what the scheduler has of it."""
        return True

    remove_lora = add_lora

    def execute_model(self, scheduler_output: Any) -> Any:
        step = self.sequences.work_in(scheduler_output)
        transferred = self._compute(scheduler_output, step)
        self.watcher.ran(scheduler_output, step)
        self.step, names, token = (
            step,
            list(scheduler_output.num_scheduled_tokens),
            self.stands_for.output_token,
        )
        samples = [work.sequence.latest_output(work.output, token) for work in step]
        self.output = releases.step_output(
            samples,
            req_ids=names,
            req_id_to_index={name: index for index, name in enumerate(names)},
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=[],
            kv_connector_output=transferred,
        )
        # Where sampling is a call of its own, the engine makes it only after a step that ran something.
        return None if names and releases.samples_in_a_call_of_its_own() else self.output

    def _compute(self, orders: Any, step: list[ScheduledChunk]) -> Any:
        """In a GPU's order. Gives what the connector reports."""
        judge, transfer = self.judge if self.watcher.follows_kv else None, self.transfer
        if transfer:
            transfer.flush(orders)
        if judge:
            judge.attempt(self.kv.prepare, orders)
        # With async scheduling, the next step is scheduled before a failure is heard of.
        invalid, self.invalid_blocks = self.invalid_blocks, transfer.load(orders) if transfer else set()
        if judge:
            judge.attempt(self.kv.excuse, invalid | self.invalid_blocks, step)
            judge.run(orders, step)
        return transfer.store(orders, self.invalid_blocks) if transfer else None

    def sample_tokens(self, grammar_output: Any) -> Any:
        runs_ahead = (self.is_built or self.transfer) and self.scheduler_config.async_scheduling
        return _Pending(self.output) if runs_ahead else self.output

    def take_draft_token_ids(self) -> Any:
        if not self.speculative_config:
            return None
        count = self.speculative_config.num_speculative_tokens
        sampled = [work.sequence.name for work in self.step if work.output]
        return outputs.DraftTokenIds(sampled, [[self.stands_for.output_token] * count for _ in sampled])

    def shutdown(self) -> None:
        if transfer := getattr(self, "transfer", None):
            for connector in transfer.ranks:
                connector.shutdown()
