"""The scheduler of a weightless server.

It logs external hits, and gives checks what a GPU's step time would: a burst that starts together, and time
to hang up.
"""

import re
import time
from collections import defaultdict
from typing import Any

from . import releases
from .scheduler import LoggingScheduler, logger, never_fatal

_BURST = re.compile(r"(kvconform\w+)burst(\d+)n")  # in a request's id: the burst's name and its size
_PACED, _PACED_STEP_S = re.compile(r"kvconform\w+paced\d"), 0.01


class WeightlessScheduler(LoggingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._gathered: dict[str, list[Any]] = defaultdict(list)
        self._logged: set[str] = set()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if any(_PACED.search(request.request_id) for request in getattr(self, "running", ())[:1]):
            time.sleep(_PACED_STEP_S)
        return super().schedule(*args, **kwargs)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        messages = super().update_from_output(*args, **kwargs)
        with never_fatal():
            if self.connector:
                self._log_external_hits(messages)
        return messages

    def _log_external_hits(self, messages: dict[int, Any]) -> None:
        """Log each request's external hit. No reply holds it, so nothing else could check the counters."""
        for output in (output for message in messages.values() for output in message.outputs):
            name = output.request_id
            is_news = name not in self._logged and releases.has_external_hits(output)
            if is_news and (usage := releases.cached_tokens(output)):
                self._logged.add(name)
                logger.info("Request %s hit through a connector: %d", name, usage[1])
            if output.finish_reason is not None:
                self._logged.discard(name)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not (burst := _BURST.search(request.request_id)):
            return super().add_request(request, *args, **kwargs)
        self._gathered[burst[1]].append((request, args, kwargs))
        if len(self._gathered[burst[1]]) == int(burst[2]):
            for one, its_args, its_kwargs in self._gathered.pop(burst[1]):
                super().add_request(one, *its_args, **its_kwargs)
        return None
