"""Starts engine cores from a `vllm serve` command, with the release's parser and config."""

import os
from typing import Any
from unittest import mock

from .. import observer, releases
from ..arguments import engine_config
from ..lmcache_server import PORT_KEY
from ..protocol import CacheGeometry, Simulate
from .cores import KvTransferParams, SimulatedCore
from .ledger import RequestLedger, SharedTier
from .sidecar import LmcacheSidecar


def start_cores(argv: list[str], task: Simulate) -> list[list[SimulatedCore]]:
    """Start the cores of each replica, with the replicas that decode first."""
    tier_count = 1 if task.shares_tier else task.replicas
    sidecars = [
        LmcacheSidecar(task.lmcache_server) if task.lmcache_server else None for _ in range(tier_count)
    ]
    tiers = [SharedTier() if task.has_outer_tier else None for _ in range(tier_count)]
    replicas: list[list[SimulatedCore]] = []
    for number in range(task.replicas):
        own = task.decode_pool if task.decode_pool and number < task.decode_pool.replicas else None
        arguments = own.arguments if own else argv
        first, tier = sum(map(len, replicas)), number % tier_count
        with mock.patch.dict(os.environ, own.environment if own else {}):
            replicas.append(
                [
                    _start_core(arguments, first + rank, sidecars[tier], tiers[tier])
                    for rank in range(own.ranks if own else task.ranks)
                ]
            )
    return replicas


def _start_core(
    argv: list[str], number: int, sidecar: LmcacheSidecar | None, tier: SharedTier | None
) -> SimulatedCore:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

    config = engine_config(argv)
    ledger = RequestLedger(tier)
    if sidecar:
        config.kv_transfer_config.kv_connector_extra_config[PORT_KEY] = sidecar.port
    observer.next_observers.append(ledger)
    return SimulatedCore(
        number, EngineCore(config, Executor.get_class(config), True), ledger, _make_request, sidecar
    )


def geometry(core: SimulatedCore) -> CacheGeometry:
    cache = core.engine.vllm_config.cache_config
    return CacheGeometry(
        block_size=cache.block_size,
        num_blocks=cache.num_gpu_blocks,
        prefix_caching=bool(cache.enable_prefix_caching),
        max_model_len=core.engine.vllm_config.model_config.max_model_len,
    )


def _make_request(
    request_id: str, tokens: Any, output_tokens: int, now: float, transfer_params: KvTransferParams
) -> Any:
    """Build a vLLM request that generates exactly `output_tokens` tokens."""
    from vllm import SamplingParams

    extra = {"kv_transfer_params": transfer_params} if transfer_params else None
    sampling = SamplingParams(max_tokens=output_tokens, ignore_eos=True, temperature=0, extra_args=extra)
    return releases.make_core_request(
        request_id=request_id, prompt_token_ids=tokens, sampling_params=sampling, arrival_time=now
    )
