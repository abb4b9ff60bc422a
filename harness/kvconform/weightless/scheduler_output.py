"""What we know of a scheduler's step. A judge that missed one of its orders would raise false alarms."""

from collections.abc import Callable, Sized
from typing import Any
from weakref import WeakSet

from .hooks import described
from .observer import WorkerObserver, logger
from .sequences import ScheduledChunk, Sequence

_FOLLOWED = """
scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens scheduled_spec_decode_tokens finished_req_ids
req_id prompt_token_ids prefill_token_ids sampling_params block_ids num_computed_tokens
req_ids resumed_req_ids new_block_ids num_output_tokens
"""
_WITHOUT_A_SAY_IN_THE_KV = """
total_num_scheduled_tokens num_common_prefix_blocks preempted_req_ids iteration_details
scheduled_encoder_inputs scheduled_encoder_input_stats free_encoder_mm_hashes encoder_input_updates
encoder_cache_events encoder_cache_epoch ec_connector_metadata ec_manager_metadata
has_structured_output_requests has_structured_output_spec_decode pending_structured_output_tokens
num_invalid_spec_tokens num_spec_tokens_to_schedule skip_drafts
mm_features lora_request pooling_params prompt_is_token_ids
new_token_ids all_token_ids resumed_from_preemption resumed_req_token_ids
"""
_KNOWN_TO_ALL = frozenset((_FOLLOWED + _WITHOUT_A_SAY_IN_THE_KV).split())


class OracleGuard:
    """Runs a judge of the KV until it meets what it does not know. The engine goes on either way."""

    def __init__(
        self,
        judge: Callable[[Any, list[ScheduledChunk]], None],
        also_knows: frozenset[str],
        watcher: WorkerObserver,
    ) -> None:
        self._judge, self._known, self._watcher = judge, _KNOWN_TO_ALL | also_knows, watcher
        self._stopped_by: str | None = None
        self._told: WeakSet[Sequence] = WeakSet()

    def attempt(self, part: Callable[..., None], *arguments: Any) -> None:
        """A part of the judge's work."""
        try:
            if not self._stopped_by:
                part(*arguments)
        except Exception as error:
            logger.warning("kvconform no longer follows the KV", exc_info=True)
            self._stopped_by = described(error)

    def _judge_if_known(self, step: Any, work: list[ScheduledChunk]) -> None:
        if unknown := self._unknown_field(step):
            self._stopped_by = f"a step has the field {unknown}"
        else:
            self._judge(step, work)

    def run(self, step: Any, work: list[ScheduledChunk]) -> None:
        self.attempt(self._judge_if_known, step, work)
        if not self._stopped_by:
            return
        for one in work:
            if one.sequence not in self._told:
                self._told.add(one.sequence)
                self._watcher.kv_not_checked(one.sequence.name, self._stopped_by)

    def _unknown_field(self, step: Any) -> str | None:
        for part in (step, step.scheduled_cached_reqs, *step.scheduled_new_reqs):
            names: set[str] = getattr(part, "__dict__", {}).keys() | part.__dataclass_fields__.keys()
            for name in sorted(names - self._known):
                if not name.startswith("_") and _is_set(getattr(part, name, None)):
                    return name
        return None


def _is_set(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else bool(value)
