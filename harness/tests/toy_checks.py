"""`kvconform test` with the toy core as every simulator. vLLM 0.36.0 gets the settings in $TOY_SETTINGS."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from kvconform.measuring.servers import ServerManager
from kvconform.plugin.__main__ import main
from toy_core import toy_target


@contextmanager
def start_toy_simulator(servers, case, flags=()):
    settings = (
        json.loads(os.environ.get("TOY_SETTINGS", "{}")) if servers._suite.choice.vllm == "0.36.0" else {}
    )
    with Path("started.txt").open("a") as log:
        log.write(f"{case.id}\n")
    yield toy_target(servers._suite.as_served(case.deployment, flags), case.load, **settings)


if __name__ == "__main__":
    ServerManager.start_simulator, ServerManager.packages = start_toy_simulator, {}
    sys.exit(main(sys.argv[1:]))
