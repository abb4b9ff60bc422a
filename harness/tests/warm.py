"""A fork server that does the start-up work of `kvconform test` once. Tests fork their runs from it."""

import multiprocessing.forkserver
import os
import sys
from pathlib import Path
from unittest import mock

_FORKS = multiprocessing.get_context("forkserver")


def run_checks(arguments, folder, output, patches):
    """Run `kvconform test` in a separate process, and return its exit status."""
    _FORKS.set_forkserver_preload(["warm_imports"])
    # The package is named too, or a second checkout would test the installed one.
    folders = Path(__file__).parent, Path(__file__).parents[1]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, folders))):
        multiprocessing.forkserver.ensure_running()
    process = _FORKS.Process(target=_run, args=(arguments, folder, output, patches, dict(os.environ)))
    process.start()
    try:
        process.join()
    finally:
        process.terminate()  # it still runs only if the test was ended early
    return process.exitcode


def _run(arguments, folder, output, patches, environment):
    from kvconform.plugin.__main__ import main

    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    os.chdir(folder)
    with output.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    for name, value in patches.items():
        mock.patch(name, value).start()
    sys.exit(main(list(map(str, arguments))))
