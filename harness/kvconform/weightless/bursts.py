"""Where a check needs what a GPU's step time brings: a burst that starts together, or time to hang up."""

import re
import time
from collections import defaultdict
from typing import Any

from .scheduler import LoggingScheduler

_BURST = re.compile(r"(kvconform\w+)burst(\d+)n")  # in a request's id: the burst's name and its size
_PACED, _PACED_STEP_S = re.compile(r"kvconform\w+paced\d"), 0.01


class WeightlessScheduler(LoggingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._gathered: dict[str, list[Any]] = defaultdict(list)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if any(_PACED.search(request.request_id) for request in getattr(self, "running", ())[:1]):
            time.sleep(_PACED_STEP_S)
        return super().schedule(*args, **kwargs)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not (burst := _BURST.search(request.request_id)):
            return super().add_request(request, *args, **kwargs)
        self._gathered[burst[1]].append((request, args, kwargs))
        if len(self._gathered[burst[1]]) == int(burst[2]):
            for one, its_args, its_kwargs in self._gathered.pop(burst[1]):
                super().add_request(one, *its_args, **its_kwargs)
        return None
