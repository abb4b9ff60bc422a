"""The tutorial works as it is written, from a wheel in an empty folder. Installs engines."""

import os
import re
import subprocess

from samples import CHECKOUT, build_wheel

MARK = "-- status"


def test_the_tutorial_prints_what_it_shows(tmp_path):
    wheel = build_wheel(tmp_path)
    page = (CHECKOUT / "docs/tutorial.md").read_text().replace("/path/to/kvconform", str(wheel))
    steps = re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)\n```)?", page, re.DOTALL)
    script = "".join(f"{commands}echo {MARK} $?\n" for commands, _ in steps)
    (empty := tmp_path / "empty").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(["bash", "-c", script], cwd=empty, env=environment, capture_output=True, text=True)
    results = re.findall(rf"(.*?){MARK} (\d+)\n", done.stdout, re.DOTALL)
    for (commands, shown), (output, status) in zip(steps, results, strict=True):
        expected = 1 if shown.startswith("BLOCKED") else 0
        assert (int(status), shown in output) == (expected, True), commands + output + done.stderr
    assert [shown.partition(":")[0] for _, shown in steps if shown][-2:] == ["BLOCKED", "OK"]
