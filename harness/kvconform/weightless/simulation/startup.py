"""Engine cores from the words of `vllm serve`, by the release's own parser and config."""

from typing import Any

from .. import observer, releases
from ..arguments import engine_config
from ..lmcache_server import PORT_KEY
from ..protocol import CacheGeometry
from .cores import Handover, SimulatedCore
from .ledger import RequestLedger
from .sidecar import LmcacheSidecar


def start_core(words: list[str], number: int, sidecar: LmcacheSidecar | None) -> SimulatedCore:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

    config, ledger = engine_config(words), RequestLedger()
    if sidecar:
        config.kv_transfer_config.kv_connector_extra_config[PORT_KEY] = sidecar.port
    observer.waiting.append(ledger)
    return SimulatedCore(
        number, EngineCore(config, Executor.get_class(config), True), ledger, _request, sidecar
    )


def geometry(core: SimulatedCore) -> CacheGeometry:
    cache = core.engine.vllm_config.cache_config
    return CacheGeometry(
        block_size=cache.block_size,
        num_blocks=cache.num_gpu_blocks,
        prefix_caching=bool(cache.enable_prefix_caching),
        max_model_len=core.engine.vllm_config.model_config.max_model_len,
    )


def _request(name: str, tokens: list[int], output: int, now: float, handover: Handover) -> Any:
    from vllm import SamplingParams

    extra = handover and {"kv_transfer_params": handover}
    sampling = SamplingParams(max_tokens=output, ignore_eos=True, temperature=0, extra_args=extra)
    return releases.core_request(
        request_id=name, prompt_token_ids=tokens, sampling_params=sampling, arrival_time=now
    )
