"""The events that vLLM publishes, from either of its two wire formats."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from kvconform.errors import HarnessFailure

BlockHash = int | bytes
_OWN_CACHE = (None, "GPU")
# The order of the fields where an event is an array. Later releases add theirs at the end.
_FIELDS = {
    "BlockStored": "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys "
    "group_idx",
    "BlockRemoved": "block_hashes medium group_idx",
    "AllBlocksCleared": "",
}


class BlockStored(Struct, frozen=True, tag=True):
    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[int]
    block_size: int
    medium: str | None = None
    group_idx: int | None = None

    @property
    def has_tokens_for_each_block(self) -> bool:
        return len(self.token_ids) == len(self.block_hashes) * self.block_size


class BlockRemoved(Struct, frozen=True, tag=True):
    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Struct, frozen=True, tag=True):
    medium: str | None = None


Event = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(frozen=True)
class EventBatch:
    number: int
    """Each rank counts its own."""
    time: float
    rank: int
    events: list[Event]
    """Those of vLLM's own cache."""
    wire_format: str | None
    """None where no event shows it."""
    stored_in_a_tier: int = 0
    """The blocks that it announces for any other medium."""


class UnknownWireFormat(HarnessFailure):
    pass


def batch_in(frames: list[bytes]) -> EventBatch:
    try:
        _topic, number, payload = frames
        time, raw, *rest = msgspec.msgpack.decode(payload)
        named = [event if isinstance(event, dict) else _with_names(event) for event in raw]
        events = msgspec.convert([event for event in named if event["type"] in _FIELDS], list[Event])
        rank = msgspec.convert(rest[0] if rest else None, int | None) or 0
        own = [event for event in events if event.medium in _OWN_CACHE]
        elsewhere = sum(
            len(event.block_hashes)
            for event in events
            if isinstance(event, BlockStored) and event.medium not in _OWN_CACHE
        )
        return EventBatch(int.from_bytes(number), float(time), rank, own, _wire_format(raw, own), elsewhere)
    except (msgspec.MsgspecError, ValueError, TypeError, LookupError) as error:
        raise UnknownWireFormat(f"KV events came in an unknown form\n{error}") from None


def _with_names(event: list[Any]) -> dict[str, Any]:
    return dict(zip(["type", *_FIELDS.get(event[0], "").split()], event, strict=False))


def _wire_format(raw: list[Any], events: list[Event]) -> str | None:
    hashes = [one for event in events if isinstance(event, BlockStored) for one in event.block_hashes]
    if not hashes:
        return None
    shape = "maps" if isinstance(raw[0], dict) else "arrays"
    return f"{shape}, with hashes as {'integers' if isinstance(hashes[0], int) else 'bytes'}"
