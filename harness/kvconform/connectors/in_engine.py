"""The KV connectors that run inside the engine's process. weightless/transfers emulates their KV copies."""

import json
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn, Self
from uuid import uuid4

from kvconform.connectors.base import Connector, ConnectorSite
from kvconform.errors import NoEstimate
from kvconform.estimates.estimate import TierModel
from kvconform.estimates.offload import offload_hits
from kvconform.layout import TierLayout, connector_name
from kvconform.support.documents import Document, compact_json

OFFLOAD_FLAG = "--kv-offloading-size"
TRANSFER_FLAG = "--kv-transfer-config"
EXTRA_CONFIG_KEY = "kv_connector_extra_config"
SIZE_KEY = "cpu_bytes_to_use"
TIERS_KEY = "secondary_tiers"
SIMPLE_VARIABLE = "VLLM_USE_SIMPLE_KV_OFFLOAD"
CPU_SIZE_VARIABLE = "LMCACHE_MAX_LOCAL_CPU_SIZE"
DISK_VARIABLE = "LMCACHE_LOCAL_DISK"
CUSTOM_OPTIONS_MODE = "options of its own"
"""The stored `TierLayout.mode` of a connector with custom options, for which there is no estimate."""
RANK_SIZE_KEY = "cpu_bytes_to_use_per_rank"
_OTHER_SIZE_KEYS = (RANK_SIZE_KEY, "num_cpu_blocks")


def _raise_no_estimate(*_: object) -> NoReturn:
    raise NoEstimate("kvconform has no cache model for this KV connector")


class InProcessConnector(Connector):
    """A KV connector that runs in the engine's process, and is set up through flags and variables."""

    rules = TierModel(_raise_no_estimate)

    def __init__(self, site: ConnectorSite) -> None:
        self._site = site
        requested = site.config
        self.config = json.loads(
            requested.transfer_config or compact_json({"kv_connector": self.connector, "kv_role": "kv_both"})
        )
        size = None if requested.is_from_user_flags else site.bytes
        self.serve_flags = [TRANSFER_FLAG, compact_json(self._sandboxed_config(self.config, size))]
        variables = {CPU_SIZE_VARIABLE: repr(size / site.gpus / 2**30)} if size else {}
        if dict(site.env).get(DISK_VARIABLE, "None") != "None":
            variables[DISK_VARIABLE] = str(site.folder / "disk")
        self.variables = variables if requested.package else {}

    @classmethod
    def start(cls, site: ConnectorSite) -> AbstractContextManager[Self]:
        return nullcontext(cls(site))

    def _sandboxed_config(self, config: Document, size: int | None) -> Document:
        """Return a --kv-transfer-config that keeps its files in kvconform's folder, and has `size` bytes.

        Without `size`, the config keeps its capacity.
        """
        extra = dict(config.get(EXTRA_CONFIG_KEY) or {})
        if "connectors" in extra:
            extra["connectors"] = [self._sandboxed_config(nested, size) for nested in extra["connectors"]]
        if "disk_path" in extra:
            extra["disk_path"] = str(self._site.folder / "disk")
        if TIERS_KEY in extra:
            extra[TIERS_KEY] = [
                tier | {"root_dir": str(self._site.folder / "disk")} for tier in extra[TIERS_KEY]
            ]
        if size and config["kv_connector"] in (Offloading.connector, SimpleOffloading.connector):
            extra = {key: value for key, value in extra.items() if key not in _OTHER_SIZE_KEYS} | {
                SIZE_KEY: size
            }
        # Drop engine_id, so that each engine generates the unique id by which other engines know it.
        return {key: value for key, value in config.items() if key != "engine_id"} | {EXTRA_CONFIG_KEY: extra}

    def layout(self, block_size: int) -> TierLayout:
        """Return the tier's layout without its capacity, which the worker reports once it has started."""
        runtime = self._site.runtime
        version = runtime.lmcache if self._site.config.package and runtime.lmcache else runtime.vllm
        has_options = (self.config.get(EXTRA_CONFIG_KEY) or {}).keys() - {SIZE_KEY}
        return TierLayout(self.key, version, block_size, None, CUSTOM_OPTIONS_MODE if has_options else None)

    def empty(self) -> None:
        """Give later requests a new tag, because in-process LMCache keys by tags but ignores salts."""
        if self._site.config.package:
            self.transfer_params = {"lmcache.tag.pass": uuid4().hex}

    @property
    def name(self) -> str:
        return connector_name(self.key)


class _CpuOffloadConnector(InProcessConnector):
    """A CPU offloading connector, which --kv-offloading-size can enable without a --kv-transfer-config."""

    def __init__(self, site: ConnectorSite) -> None:
        super().__init__(site)
        if site.bytes and not site.config.transfer_config:
            self.serve_flags = [f"{OFFLOAD_FLAG}={site.bytes / 2**30!r}"]
            self.variables = {SIMPLE_VARIABLE: str(int(self.key == SimpleOffloading.key))}


class Offloading(_CpuOffloadConnector):
    """vLLM's `OffloadingConnector`, which offloads KV to a CPU tier.

    It needs no clearing between passes, because it evicts the blocks of earlier passes first.
    """

    key = "offload"
    connector = "OffloadingConnector"
    rules = TierModel(offload_hits, counts_the_last_token=True)


class SimpleOffloading(_CpuOffloadConnector):
    """vLLM's `SimpleCPUOffloadConnector`, a second implementation of a CPU tier."""

    key = "simple_offload"
    connector = "SimpleCPUOffloadConnector"


class LmcacheInProcess(InProcessConnector):
    """`LMCacheConnectorV1`, which runs LMCache inside the engine's process."""

    key = "lmcache_in_process"
    connector = "LMCacheConnectorV1"
    package = "lmcache"
    is_sized_for_one_gpu = True


class Nixl(InProcessConnector):
    """vLLM's `NixlConnector`, which transfers KV for prefill/decode (P/D) disaggregation."""

    key = "nixl"
    connector = "NixlConnector"
    rules = TierModel(_raise_no_estimate, counts_the_last_token=True)


class Multi(InProcessConnector):
    """vLLM's `MultiConnector`, which combines several KV connectors."""

    key = "several"
    connector = "MultiConnector"
