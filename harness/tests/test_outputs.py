"""No command destroys a file that it was not asked to replace, or mixes messages into its output."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvconform.cases.rows import CaseRow
from samples import CHAT, TRICKY, write_case

TRACE = ("-i", TRICKY / "wide-ids.jsonl", "--trace-block-size=16")
WRITERS = {
    "gen-dataset": ("gen-dataset", *TRACE, "--tokenizer=qwen30", "-o"),
    "synthesize": ("synthesize", *TRACE, "--num-requests=4", "-o"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_standard_output_is_appended_to_and_gets_only_the_rows(cli, tmp_path, name):
    cli(*WRITERS[name], tmp_path / "plain")
    (path := tmp_path / "appended").write_text("earlier\n")
    command = [sys.executable, "-m", "kvconform", *WRITERS[name], "/dev/stdout"]
    with path.open("a") as file:
        subprocess.run(command, stdout=file, check=True)
    piped = subprocess.run(command, capture_output=True, text=True, check=True)
    assert path.read_text() == "earlier\n" + piped.stdout == "earlier\n" + (tmp_path / "plain").read_text()
    assert "Wrote" in piped.stderr


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_named_as_compressed_is_compressed_or_refused(cli, tmp_path, name):
    statuses = [cli(*WRITERS[name], tmp_path / file).status for file in ("a", "b.gz", "c.gz", "d.zst")]
    assert statuses == [0, 0, 0, 2]
    assert gzip.decompress((tmp_path / "b.gz").read_bytes()) == (tmp_path / "a").read_bytes()
    assert (tmp_path / "b.gz").read_bytes() == (tmp_path / "c.gz").read_bytes()


def test_an_interruption_keeps_what_another_run_wrote_into_a_new_root(cli, tmp_path, monkeypatch):
    root = tmp_path / "new/out"

    def another_run_then_ctrl_c(_):
        (root / "theirs.txt").write_text("kept")
        raise KeyboardInterrupt

    monkeypatch.setattr(CaseRow, "vector_line", another_run_then_ctrl_c)
    assert cli("materialize", "case", write_case(tmp_path, "c", CHAT), "--output-root", root).status == 130
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("theirs.txt", "kept")]


def test_a_case_folder_never_replaces_its_own_source(cli, tmp_path):
    (source := tmp_path / "private/dataset.jsonl").parent.mkdir()
    shutil.copy(TRACE[1], source)
    case = write_case(tmp_path, "c", CHAT, source={"file": str(source), "block_size": 16}, dataset="vllm")
    status, _, err = cli("materialize", "case", case, "--output-root", tmp_path)
    assert (status, "also an input" in err, source.read_bytes()) == (2, True, TRACE[1].read_bytes())


@pytest.mark.parametrize(
    "outputs", [("--html", "old"), ("--markdown", "link"), ("--html", "x", "--markdown", "./x")], ids=str
)
def test_a_comparisons_reports_replace_no_record_and_not_each_other(cli, tmp_path, monkeypatch, outputs):
    monkeypatch.chdir(tmp_path)
    record = Path(shutil.copy(TRICKY / "records/ok.json", "old"))
    Path("link").symlink_to(record)
    assert cli("compare", record, record, *outputs).status == 2
    assert (json.loads(record.read_text())["complete"], Path("x").exists()) == (True, False)


def test_a_repository_with_its_own_tokenizer_can_move(cli, tmp_path, monkeypatch, qwen):
    (model := tmp_path / "repository/models/mine").mkdir(parents=True)
    for path in qwen.folder.glob("tokenizer*"):
        shutil.copy(path, model)
    shape = {"model_type": "qwen3", "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
    (model / "config.json").write_text(json.dumps({"architectures": ["Qwen3ForCausalLM"], **shape}))
    monkeypatch.chdir(tmp_path / "repository")
    assert cli("init", "--model", model).status == 0
    Path("cases/printed.profile.yaml").write_text(cli("profile", "models/mine", "--name", "printed").out)
    write_case(Path(), "other", CHAT, model="printed.profile.yaml")

    monkeypatch.chdir(tmp_path)
    moved = (tmp_path / "repository").rename(tmp_path / "moved")
    for name in ("chat", "other"):
        assert cli("materialize", "case", moved / f"cases/{name}.yaml", "--output-root", name).status == 0
    assert not any(str(tmp_path) in path.read_text() for path in moved.glob("cases/*.profile.yaml"))
