"""uv uses the user's package index, and ignores their project's settings. The index here is a folder."""

import tempfile
import zipfile

import pytest

from kvconform.installation.environments import releases_between

OVERRIDES = """\
[project]
name = "theirs"
version = "1"

[tool.uv]
override-dependencies = ["sample==1.0"]
"""


def write_index(folder, versions):
    (project := folder / "sample").mkdir(parents=True)
    for version in versions:
        with zipfile.ZipFile(project / f"sample-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: sample\nVersion: {version}\n"
            wheel.writestr(f"sample-{version}.dist-info/METADATA", metadata)
    links = "".join(f'<a href="{path.name}">{path.name}</a>' for path in project.iterdir())
    (project / "index.html").write_text(links)
    return folder.as_uri()


@pytest.fixture(autouse=True)
def only_pips_index(tmp_path, monkeypatch):
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_INDEX_URL", write_index(tmp_path / "pip", ["1.0", "2.0", "3.0"]))


def test_pips_index_is_used():
    assert releases_between("sample", "1.0", "3.0") == ["2.0"]


def test_uvs_own_index_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_INDEX_URL", write_index(tmp_path / "uv", ["1.0", "2.5", "3.0"]))
    assert releases_between("sample", "1.0", "3.0") == ["2.5"]


def test_a_project_around_the_cache_and_the_temporary_files_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(OVERRIDES)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert releases_between("sample", "1.0", "3.0") == ["2.0"]
