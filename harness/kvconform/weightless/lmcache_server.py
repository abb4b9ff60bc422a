"""LMCache's own server, which puts off an eviction while a given file exists.

It evicts once a second. Within a request it would find it half stored, and take other chunks than after it.
"""

import sys
import time
from pathlib import Path
from typing import Any

from . import confinement, failures

_REFRESH_S = 0.05  # the status shows a request's end just before its chunks are refreshed


def put_off_evictions(while_exists: Path) -> None:
    from lmcache.v1.distributed.eviction_policy.lru import LRUEvictionPolicy

    choose = LRUEvictionPolicy.get_eviction_actions

    def choose_between_requests(*args: Any, **kwargs: Any) -> Any:
        while while_exists.exists():
            time.sleep(_REFRESH_S)
        time.sleep(_REFRESH_S)
        return choose(*args, **kwargs)

    LRUEvictionPolicy.get_eviction_actions = choose_between_requests


if __name__ == "__main__":
    confinement.stay_on_loopback()
    with failures.noting():
        from lmcache.cli.main import main

        put_off_evictions(Path(sys.argv.pop(1)))
        main()
