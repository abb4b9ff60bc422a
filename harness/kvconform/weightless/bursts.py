"""Lets requests that are sent as one burst reach the scheduler together, as they do behind a GPU's step."""

import re
from collections import defaultdict
from typing import Any

from .scheduler import LoggingScheduler

_BURST = re.compile(r"(kvconform\w+)burst(\d+)n")  # in a request's id: the burst's name and its size


class WeightlessScheduler(LoggingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._gathered: dict[str, list[Any]] = defaultdict(list)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not (burst := _BURST.search(request.request_id)):
            return super().add_request(request, *args, **kwargs)
        self._gathered[burst[1]].append((request, args, kwargs))
        if len(self._gathered[burst[1]]) == int(burst[2]):
            for one, its_args, its_kwargs in self._gathered.pop(burst[1]):
                super().add_request(one, *its_args, **its_kwargs)
        return None
