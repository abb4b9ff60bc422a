"""Decodes the KV events that vLLM publishes, in either of its two wire formats."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from kvconform.errors import HarnessFailure

BlockHash = int | bytes
_GPU_MEDIA = (None, "GPU")
# This is the order of the fields in an event that is encoded as an array. Later releases append new ones.
_FIELDS = {
    "BlockStored": "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys "
    "group_idx",
    "BlockRemoved": "block_hashes medium group_idx",
    "AllBlocksCleared": "",
}


class BlockStored(Struct, frozen=True, tag=True):
    """vLLM's event for blocks that were added to a cache."""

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
    """vLLM's event for blocks that were removed from a cache."""

    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Struct, frozen=True, tag=True):
    """vLLM's event for a cache that was reset."""

    medium: str | None = None


Event = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(frozen=True)
class EventBatch:
    """One message of KV events from one data-parallel rank."""

    number: int
    """The sequence number, which each rank counts separately."""
    time: float
    rank: int
    events: list[Event]
    """The events about vLLM's GPU cache."""
    wire_format: str | None
    """A description of the encoding, or None if the batch has no stored GPU block to show it."""
    blocks_stored_in_tiers: int = 0
    """The number of blocks that the batch announces as stored in any medium other than the GPU."""


class UnknownWireFormat(HarnessFailure):
    """vLLM sent KV events in a format that kvconform cannot decode."""


def decode_batch(frames: list[bytes]) -> EventBatch:
    """Decode the frames of one ZeroMQ message, dropping events of unknown types."""
    try:
        _topic, number, payload = frames
        time, raw_events, *rest = msgspec.msgpack.decode(payload)
        named = [event if isinstance(event, dict) else _array_to_map(event) for event in raw_events]
        events = msgspec.convert([event for event in named if event["type"] in _FIELDS], list[Event])
        rank = msgspec.convert(rest[0] if rest else None, int | None) or 0
        gpu_events = [event for event in events if event.medium in _GPU_MEDIA]
        tier_blocks = sum(
            len(event.block_hashes)
            for event in events
            if isinstance(event, BlockStored) and event.medium not in _GPU_MEDIA
        )
        return EventBatch(
            int.from_bytes(number),
            float(time),
            rank,
            gpu_events,
            _wire_format(raw_events, gpu_events),
            tier_blocks,
        )
    except (msgspec.MsgspecError, ValueError, TypeError, LookupError) as error:
        raise UnknownWireFormat(f"KV events came in an unknown form\n{error}") from None


def _array_to_map(event: list[Any]) -> dict[str, Any]:
    """Convert an event that is encoded as an array into a map."""
    return dict(zip(["type", *_FIELDS.get(event[0], "").split()], event, strict=False))


def _wire_format(raw: list[Any], events: list[Event]) -> str | None:
    hashes = [
        block_hash for event in events if isinstance(event, BlockStored) for block_hash in event.block_hashes
    ]
    if not hashes:
        return None
    shape = "maps" if isinstance(raw[0], dict) else "arrays"
    return f"{shape}, with hashes as {'integers' if isinstance(hashes[0], int) else 'bytes'}"
