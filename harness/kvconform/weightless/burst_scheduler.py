"""The scheduler of a weightless server, which logs external hits and can hold back or slow down requests.

A weightless step takes almost no time. So this scheduler gives checks what a GPU's step time would: a burst
of requests that start together, and enough time for a client to disconnect.
"""

import re
import time
from collections import defaultdict
from typing import Any

from . import releases
from .scheduler import LoggingScheduler, ignore_logging_errors, logger
from .thread_turns import set_turns

# These patterns match request ids. The groups of the first are the burst's name and its size.
_BURST = re.compile(r"(kvconform\w+)burst(\d+)n")
_PACED = re.compile(r"kvconform\w+paced\d")
_ALONE = re.compile(r"kvconform\w+alonen\d")
_PACED_STEP_S = 0.01


class WeightlessScheduler(LoggingScheduler):
    """A `LoggingScheduler` that also logs external hits, and acts on markers in request ids.

    It admits a burst's requests only when all have arrived, and slows the steps of a paced request. For a
    request that is sent alone, it lets the engine's threads take longer turns.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held_bursts: dict[str, list[Any]] = defaultdict(list)
        self._logged_ids: set[str] = set()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if any(_PACED.search(request.request_id) for request in getattr(self, "running", ())[:1]):
            time.sleep(_PACED_STEP_S)
        return super().schedule(*args, **kwargs)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        messages = super().update_from_output(*args, **kwargs)
        with ignore_logging_errors():
            if self.connector:
                self._log_external_hits(messages)
        return messages

    def _log_external_hits(self, messages: dict[int, Any]) -> None:
        """Log each request's external hit, which the counter checks need and no API reply contains."""
        for output in (output for message in messages.values() for output in message.outputs):
            request_id = output.request_id
            should_log = request_id not in self._logged_ids and releases.has_external_hits(output)
            if should_log and (usage := releases.cached_tokens(output)):
                self._logged_ids.add(request_id)
                logger.info("Request %s hit through a connector: %d", request_id, usage[1])
            if output.finish_reason is not None:
                self._logged_ids.discard(request_id)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        set_turns(bool(_ALONE.search(request.request_id)))
        if not (burst := _BURST.search(request.request_id)):
            return super().add_request(request, *args, **kwargs)
        self._held_bursts[burst[1]].append((request, args, kwargs))
        if len(self._held_bursts[burst[1]]) == int(burst[2]):
            for held, held_args, held_kwargs in self._held_bursts.pop(burst[1]):
                super().add_request(held, *held_args, **held_kwargs)
        return None
