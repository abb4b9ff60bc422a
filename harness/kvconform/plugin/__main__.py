"""Runs pytest on the built-in checks from any folder. `kvconform test` replaces its process with this one."""

import os
import signal
import sys
from pathlib import Path

import pytest

from kvconform.options import NO_CHECKS_STATUS, OPTIONS_FILE_FLAG, join_values
from kvconform.support.directories import CHECKS


def main(options: list[str]) -> int:
    # Ignore the current folder's pytest settings, and pass no bare path, which remote xdist workers refuse.
    pytest_args = ["-p", "kvconform.plugin", "-p", "kvconform.plugin.command"]
    pytest_args += ["--noconftest", f"--config-file={os.devnull}", f"--rootdir={CHECKS}"]
    pytest_args += [
        f"--override-ini=cache_dir={Path('.pytest_cache').absolute()}",
        "--pyargs",
        "kvconform.checks",
    ]
    # A cancelled CI job sends SIGTERM, and must clean up just as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = pytest.main([*pytest_args, *join_values(options)])
    # `gate` and `simulate` need to tell an empty selection from other bad input.
    if status == NO_CHECKS_STATUS and any(option.startswith(OPTIONS_FILE_FLAG) for option in options):
        return NO_CHECKS_STATUS
    return 2 if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED) else int(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
