"""The known fields of vLLM's scheduler output, and a guard that stops the KV check at an unknown one.

A check that missed one of the scheduler's instructions would raise false alarms.
"""

import functools
from collections.abc import Callable, Sized
from typing import Any
from weakref import WeakSet

from .hooks import describe_error
from .observer import WorkerObserver, logger
from .sequences import ScheduledChunk, Sequence

_TRACKED = """
scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens scheduled_spec_decode_tokens finished_req_ids
req_id prompt_token_ids prefill_token_ids sampling_params block_ids num_computed_tokens
req_ids resumed_req_ids new_block_ids num_output_tokens
"""
_IRRELEVANT_TO_KV = """
total_num_scheduled_tokens num_common_prefix_blocks preempted_req_ids iteration_details
scheduled_encoder_inputs scheduled_encoder_input_stats free_encoder_mm_hashes encoder_input_updates
encoder_cache_events encoder_cache_epoch ec_connector_metadata ec_manager_metadata
has_structured_output_requests has_structured_output_spec_decode pending_structured_output_tokens
num_invalid_spec_tokens num_spec_tokens_to_schedule skip_drafts
mm_features lora_request pooling_params prompt_is_token_ids
new_token_ids all_token_ids resumed_from_preemption resumed_req_token_ids
"""
_KNOWN_FIELDS = frozenset((_TRACKED + _IRRELEVANT_TO_KV).split())


class OracleGuard:
    """Runs a check of the KV until it raises an error or meets an unknown field. The engine keeps running."""

    def __init__(
        self,
        check: Callable[[Any, list[ScheduledChunk]], None],
        extra_fields: frozenset[str],
        observer: WorkerObserver,
    ) -> None:
        self._check = check
        self._known_fields = _KNOWN_FIELDS | extra_fields
        self._observer = observer
        self._stop_reason: str | None = None
        self._reported: WeakSet[Sequence] = WeakSet()

    def attempt(self, part: Callable[..., None], *arguments: Any) -> None:
        """Call one part of the check, unless the check has stopped. An error in the part stops the check."""
        try:
            if not self._stop_reason:
                part(*arguments)
        except Exception as error:
            logger.warning("kvconform stops checking the shadow KV because of this error", exc_info=True)
            self._stop_reason = describe_error(error)

    def _check_if_known(self, scheduler_output: Any, chunks: list[ScheduledChunk]) -> None:
        if unknown := self._unknown_field(scheduler_output):
            self._stop_reason = f"vLLM's scheduler output has the unknown field {unknown}"
        else:
            self._check(scheduler_output, chunks)

    def run(self, scheduler_output: Any, chunks: list[ScheduledChunk]) -> None:
        """Check one step. Once the check has stopped, report each request as unchecked instead."""
        self.attempt(self._check_if_known, scheduler_output, chunks)
        if not self._stop_reason:
            return
        for chunk in chunks:
            if chunk.sequence not in self._reported:
                self._reported.add(chunk.sequence)
                self._observer.on_kv_not_checked(chunk.sequence.name, self._stop_reason)

    def _unknown_field(self, scheduler_output: Any) -> str | None:
        """Return the name of a public field that is set in the scheduler output but not known, or None."""
        for part in (
            scheduler_output,
            scheduler_output.scheduled_cached_reqs,
            *scheduler_output.scheduled_new_reqs,
        ):
            fields = *part.__dataclass_fields__, *getattr(part, "__dict__", ())
            for name in _unknown_names(fields, self._known_fields):
                if _is_set(getattr(part, name, None)):
                    return name
        return None


@functools.cache
def _unknown_names(names: tuple[str, ...], known: frozenset[str]) -> list[str]:
    return sorted(name for name in set(names) - known if not name.startswith("_"))


def _is_set(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else bool(value)
