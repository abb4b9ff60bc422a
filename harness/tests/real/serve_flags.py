"""Prints fixtures/serve-flags.json, from the argument parser of each tested release. Installs engines."""

import json
import subprocess
import tempfile
from pathlib import Path

from kvconform.engines.choice import choose_engine_to_start
from kvconform.engines.vllm.setup import write_plugin
from kvconform.releases import TESTED_VLLM
from kvconform.support.documents import json_text

ASK = """
import argparse, json
from kvconform_weightless.arguments import serve_parser

found = {}
for spelling, action in serve_parser()[1]._option_string_actions.items():
    name = next(one for one in action.option_strings if one.startswith("--"))
    if isinstance(action, argparse.BooleanOptionalAction):
        action(None, parsed := argparse.Namespace(), None, spelling)
        name = name if getattr(parsed, action.dest) else name.replace("--", "--no-", 1)
    found[spelling] = name, {0: "switches", "+": "lists", "*": "lists"}.get(action.nargs, "others")
print(json.dumps(found))
"""


def flags_of(release):
    """Map each spelling of a `vllm serve` flag to the flag's canonical name and its kind."""
    with tempfile.TemporaryDirectory() as folder:
        runtime = choose_engine_to_start(release, None).runtime(Path(folder), 600)
        variables = runtime.environment(0, write_plugin(Path(folder, "plugin")))
        printed = subprocess.check_output([runtime.python, "-c", ASK], env=variables, cwd=folder, text=True)
    return json.loads(printed.splitlines()[-1])


def vocabulary():
    """Return the flags of all tested releases. Where releases differ, the newest decides."""
    flags = {spelling: meaning for release in TESTED_VLLM for spelling, meaning in flags_of(release).items()}
    kinds = {
        kind: sorted({name for name, its_kind in flags.values() if its_kind == kind})
        for kind in ("switches", "lists", "others")
    }
    return kinds | {"aliases": {spelling: name for spelling, (name, _) in flags.items() if spelling != name}}


if __name__ == "__main__":
    print(json_text(vocabulary()), end="")
