"""The manual builds, its links lead somewhere, and its reference and `--help` are those of the code."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from markdown.extensions.toc import slugify

from kvconform.cli import parsers
from kvconform.cli.help import EXAMPLES, GROUPS
from samples import CHECKOUT

DOCS = CHECKOUT / "docs"


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(DOCS / "reference/generate.py"))["pages"]()


def test_the_generated_reference_is_current(pages):
    stale = [name for name, text in pages.items() if (DOCS / "reference" / name).read_text() != text]
    assert not stale, "Run `python docs/reference/generate.py`."


def test_every_argument_key_and_check_is_described(pages):
    rows = [line for text in pages.values() for line in text.splitlines() if line.startswith("| `")]
    assert len(rows) > 400
    assert [row for row in rows if not row.endswith(". |") or row.endswith("| Required. |")] == []


@pytest.mark.parametrize("link", ["", "[a page](absent.md)", "[a heading](tutorial.md#absent)"])
def test_the_manual_builds_unless_a_link_is_broken(tmp_path, link):
    shutil.copy(CHECKOUT / "mkdocs.yml", tmp_path)
    with (shutil.copytree(DOCS, tmp_path / "docs") / "README.md").open("a") as page:
        print(f"\n{link}", file=page)
    done = subprocess.run(
        [sys.executable, "-m", "mkdocs", "build"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "absent" in done.stderr) == (bool(link), bool(link)), done.stderr


def leads_somewhere(link):
    name, _, anchor = link.partition("#")
    if not (path := CHECKOUT / name).is_file():
        return False
    return not anchor or anchor in [
        slugify(one, "-") for one in re.findall(r"(?m)^#+ (.*)", path.read_text())
    ]


def test_links_into_the_manual_lead_somewhere():
    links = [
        f"{page.name}{link}" if link.startswith("#") else link
        for page in CHECKOUT.glob("*.md")
        for link in re.findall(r"\]\((?!https?:)(.*?)\)", page.read_text())
    ]
    for source in (CHECKOUT / "harness/kvconform").rglob("*.py"):
        links += re.findall(r"docs/[\w/-]+\.md", source.read_text())
    assert len(links) > 50
    assert [link for link in links if not leads_somewhere(link)] == []
    assert not leads_somewhere("docs/tutorial.md#absent")


def test_the_help_lists_each_command_once_and_the_first_steps_first(cli):
    listed = re.findall(r"(?m)^  ([a-z][\w-]+)  ", cli("--help").out)
    assert listed == [name for names in GROUPS.values() for name in names]
    assert (listed[:2], sorted(listed)) == (["init", "gate"], sorted(parsers()[1]))


@pytest.mark.parametrize("command", EXAMPLES)
def test_a_commands_help_ends_with_an_example_that_parses(cli, command):
    example = cli(*command.split(), "--help").out.splitlines()[-1]
    assert example.startswith(f"  kvconform {command}")
    _, name, *words = shlex.split(example)
    assert parsers()[1][name].parse_known_args(words)[1] == []
