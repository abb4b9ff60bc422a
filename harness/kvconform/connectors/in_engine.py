"""Connectors that live in the engine's process. weightless/transfers stands in for their copies."""

import json
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn, Self
from uuid import uuid4

from kvconform.connectors.base import Connector, ConnectorSite
from kvconform.errors import NoEstimate
from kvconform.estimates.estimate import TierModel
from kvconform.estimates.offload import offload_hits
from kvconform.layout import TierLayout, tier_name
from kvconform.support.documents import Document, compact_json

OFFLOAD_FLAG, TRANSFER_FLAG = "--kv-offloading-size", "--kv-transfer-config"
EXTRA, SIZE_KEY = "kv_connector_extra_config", "cpu_bytes_to_use"
SIMPLE_VARIABLE, CPU_SIZE_VARIABLE = "VLLM_USE_SIMPLE_KV_OFFLOAD", "LMCACHE_MAX_LOCAL_CPU_SIZE"
DISK_VARIABLE = "LMCACHE_LOCAL_DISK"
OWN_OPTIONS = "options of its own"
RANK_SIZE_KEY = "cpu_bytes_to_use_per_rank"
_OTHER_SIZES = (RANK_SIZE_KEY, "num_cpu_blocks")


def _no_rules(*_: object) -> NoReturn:
    raise NoEstimate("kvconform has no rules for this tier")


class InProcessConnector(Connector):
    rules = TierModel(_no_rules)

    def __init__(self, site: ConnectorSite) -> None:
        request, self._site = site.request, site
        self.config = json.loads(
            request.config or compact_json({"kv_connector": self.connector, "kv_role": "kv_both"})
        )
        size = None if request.is_as_written else site.bytes
        self.serve_flags = [TRANSFER_FLAG, compact_json(self._confined(self.config, size))]
        variables = {CPU_SIZE_VARIABLE: repr(size / site.gpus / 2**30)} if size else {}
        if dict(site.env).get(DISK_VARIABLE, "None") != "None":
            variables[DISK_VARIABLE] = str(site.folder / "disk")
        self.variables = variables if request.package else {}

    @classmethod
    def start(cls, site: ConnectorSite) -> AbstractContextManager[Self]:
        return nullcontext(cls(site))

    def _confined(self, config: Document, size: int | None) -> Document:
        """With its files in our folder, and with `size` in place of its own."""
        extra = dict(config.get(EXTRA) or {})
        if "connectors" in extra:
            extra["connectors"] = [self._confined(one, size) for one in extra["connectors"]]
        if "disk_path" in extra:
            extra["disk_path"] = str(self._site.folder / "disk")
        if size and config["kv_connector"] in (Offloading.connector, SimpleOffloading.connector):
            extra = {key: value for key, value in extra.items() if key not in _OTHER_SIZES} | {SIZE_KEY: size}
        # Each engine makes its own, by which the others know it.
        return {key: value for key, value in config.items() if key != "engine_id"} | {EXTRA: extra}

    def layout(self, block_size: int) -> TierLayout:
        """The worker's report has its true size."""
        runtime = self._site.runtime
        version = runtime.lmcache if self._site.request.package and runtime.lmcache else runtime.vllm
        has_options = (self.config.get(EXTRA) or {}).keys() - {SIZE_KEY}
        return TierLayout(self.key, version, block_size, None, OWN_OPTIONS if has_options else None)

    def empty(self) -> None:
        """LMCache in process ignores salts, so each pass gets a tag, which is part of its keys."""
        if self._site.request.package:
            self.request_fields = {"kv_transfer_params": {"lmcache.tag.pass": uuid4().hex}}

    @property
    def name(self) -> str:
        return "its CPU tier" if self.key == Offloading.key else tier_name(self.key)


class _ByItsSize(InProcessConnector):
    def __init__(self, site: ConnectorSite) -> None:
        super().__init__(site)
        if site.bytes and not site.request.config:
            self.serve_flags = [f"{OFFLOAD_FLAG}={site.bytes / 2**30!r}"]
            self.variables = {SIMPLE_VARIABLE: str(int(self.key == SimpleOffloading.key))}


class Offloading(_ByItsSize):
    """Other passes' blocks are the first that it evicts, so it needs no emptying."""

    key, connector = "offload", "OffloadingConnector"
    rules = TierModel(offload_hits, counts_the_last_token=True)


class SimpleOffloading(_ByItsSize):
    key, connector = "simple_offload", "SimpleCPUOffloadConnector"


class LmcacheInProcess(InProcessConnector):
    key, connector, package = "lmcache_in_process", "LMCacheConnectorV1", "lmcache"
    is_sized_for_one_gpu = True


class Nixl(InProcessConnector):
    key, connector = "nixl", "NixlConnector"
    rules = TierModel(_no_rules, counts_the_last_token=True)


class Multi(InProcessConnector):
    key, connector = "several", "MultiConnector"
