"""The shell reader against real bash, which runs each script with a stub in place of `vllm`."""

import os
import shlex
import shutil
import subprocess

import pytest

from kvconform import InputError
from kvconform.deployments.files.reading import DeploymentFile, read_deployment
from shell_scripts import script_of

SCRIPTS, PARTS = 2000, 8
PROGRAMS = {
    "vllm": 'printf -v line "%q " ${VLLM_A+"VLLM_A=$VLLM_A"} ${VLLM_B+"VLLM_B=$VLLM_B"} "|" "$@"\n'
    'echo "$line" >>"$LOG"',
    "probe": "exit $MACHINE",
    "figure": "echo $((MACHINE + 4))",
}
FILES = {"more.sh": "B=6\n", "more.env": "VLLM_A=8\n", "more.txt": "4\n5\n"}


def write_files(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)


def servers_in_bash(folder, machine):
    """Return the command line of each server that the script starts on this machine."""
    write_files(folder)
    (log := folder / "started").write_text("")
    (folder / "marker").unlink(missing_ok=True)
    if machine:
        (folder / "marker").touch()
    env = {"PATH": f"{folder / 'bin'}:{os.defpath}", "LOG": str(log), "MACHINE": str(machine)}
    command = [shutil.which("bash"), "start.sh"]
    subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, timeout=60, check=False)
    return log.read_text().splitlines()


def described_by(lines, folder):
    """Return what the reader makes of the same servers, written with no construct at all."""
    plain = []
    for words in map(shlex.split, lines):
        bar = words.index("|")
        ending = " &" if words[-2:] == ["--port", "1"] else ""
        plain.append(f"env {shlex.join([*words[:bar], 'vllm', *words[bar + 1 :]])}{ending}")
    (path := folder / "plain.sh").write_text("\n".join(plain))
    try:
        return read_deployment(DeploymentFile(path))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("part", range(PARTS))
def test_a_script_is_read_as_bash_runs_it_or_is_refused(tmp_path, part, record_property):
    (tmp_path / "bin").mkdir()
    for name, text in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f"#!{shutil.which('bash')}\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    seeds, compared, wrong = range(part, SCRIPTS, PARTS), 0, []
    for seed in seeds:
        (path := tmp_path / "start.sh").write_text(script := script_of(seed))
        write_files(tmp_path)
        try:
            deployment = read_deployment(DeploymentFile(path))
        except InputError:
            continue
        # A script that stops before its server has no deployment to compare.
        runs = [lines for machine in (0, 1) if (lines := servers_in_bash(tmp_path, machine))]
        compared += bool(runs)
        if any(described_by(lines, tmp_path) != deployment for lines in runs):
            wrong.append(f"seed {seed}:\n{script}bash: {runs}\nkvconform: {deployment}")
    record_property("compared", compared)
    assert not wrong, "\n\n".join(sorted(wrong, key=len)[:3])
    assert compared > len(seeds) / 2, "a reader that refuses most scripts would pass too"
