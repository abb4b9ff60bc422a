"""A worker that answers every request with one constant token, again and again."""

import dataclasses
import os
from typing import Any

import numpy as np
import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import worker_base

from .kv import HEAD_SIZE, LAYERS, TOKEN_BYTES, KvTransfer
from .report import write_report

# These differ between releases.
_OUTPUT_FIELDS = {field.name: str(field.type) for field in dataclasses.fields(ModelRunnerOutput)}
_SAMPLES_ARE_ARRAYS = "ndarray" in _OUTPUT_FIELDS["sampled_token_ids"]


class WeightlessWorker(worker_base.WorkerBase):
    def init_device(self) -> None:
        self.token = int(os.environ["KVCONFORM_OUTPUT_TOKEN"])
        self.lengths: dict[str, int] = {}
        self.transfer: KvTransfer | None = None
        self.output: Any = None

    def _layer_specs(self, kind: Any) -> dict[str, Any]:
        spec = kind(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=HEAD_SIZE, dtype=torch.float16
        )
        return dict.fromkeys(LAYERS, spec)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self._layer_specs(kv_cache_interface.FullAttentionSpec)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Takes the place of get_kv_cache_spec in the newest releases."""
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        specs = self._layer_specs(kv_cache_interface.AttentionSpec)
        return {layer: FullAttentionManager.layer_config(spec) for layer, spec in specs.items()}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        blocks = self.cache_config.num_gpu_blocks_override or 0
        return int(
            max(int(os.environ["KVCONFORM_KV_TOKENS"]), blocks * self.cache_config.block_size) * TOKEN_BYTES
        )

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        write_report(self.vllm_config, kv_cache_config)
        if self.vllm_config.kv_transfer_config is not None:
            self.transfer = KvTransfer(self.vllm_config, kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        return worker_base.CompilationTimes(0.0, 0.0) if hasattr(worker_base, "CompilationTimes") else 0.0

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """What the engine asks of a worker that has a model."""

    load_model = initialize_cache = reset_encoder_cache = reset_mm_cache = take_draft_token_ids = _nothing
    get_kv_connector_handshake_metadata = notify_kv_cache_ready = _nothing

    def execute_model(self, scheduler_output: Any) -> Any:
        step = scheduler_output
        for name in step.finished_req_ids:
            self.lengths.pop(name, None)
        seen = step.scheduled_cached_reqs
        computed = dict(zip(seen.req_ids, seen.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            # After a preemption, some releases send a request as new, with its output so far.
            tokens = getattr(request, "prefill_token_ids", None) or request.prompt_token_ids
            self.lengths[request.req_id] = len(tokens)
            computed[request.req_id] = request.num_computed_tokens

        samples: list[Any] = []
        for name, scheduled in step.num_scheduled_tokens.items():
            caught_up = computed[name] + scheduled >= self.lengths[name]
            if caught_up:
                self.lengths[name] = computed[name] + scheduled + 1
            sample = [self.token] if caught_up else []
            samples.append(np.array(sample, dtype=np.int64) if _SAMPLES_ARE_ARRAYS else sample)
        names = list(step.num_scheduled_tokens)
        fields: dict[str, Any] = {
            "req_ids": names,
            "req_id_to_index": {name: index for index, name in enumerate(names)},
            "sampled_token_ids": samples,
            "logprobs": None,
            "prompt_logprobs_dict": {},
            "pooler_output": [],
            "kv_connector_output": self.transfer.run(step, computed) if self.transfer else None,
        }
        self.output = ModelRunnerOutput(**{name: fields[name] for name in fields.keys() & _OUTPUT_FIELDS})
        # Where sampling is a call of its own, the engine makes it only after a step that ran something.
        return None if names and hasattr(worker_base.WorkerBase, "sample_tokens") else self.output

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.output

    def shutdown(self) -> None:
        if transfer := getattr(self, "transfer", None):
            transfer.connector.shutdown()
