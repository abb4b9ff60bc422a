import json
import shutil

import pytest
from markdown_it import MarkdownIt

from kvconform.reports.page import html
from kvconform.reports.run import run_report
from kvconform.reports.text import markdown, terminal_lines
from records import run_record, typed
from samples import CHURN

NAME = "<img src=x onerror=document.title='ran'> | **b** [a](b) $\\x$ \x1b[2J"
SHOWN = NAME.partition(" \x1b")[0]


def failing_record():
    record = run_record(NAME)
    record["cases"][NAME]["hits"]["observed"][1] = 16
    record["checks"][0] |= {"outcome": "failed", "message": f"{NAME}\nsecond line"}
    return record


@pytest.mark.parametrize(
    ("kind", "verdict", "charts"), [("run", "FAILED", 2), ("compare", "BLOCKED", 3), ("analyze", "<img", 7)]
)
def test_a_page_leads_with_its_verdict_draws_its_charts_and_keeps_names_as_text(
    cli, browser, tmp_path, kind, verdict, charts
):
    path = tmp_path / "page.html"
    if kind == "run":
        path.write_text(html(run_report(typed(failing_record()))))
    elif kind == "compare":
        for name, record in (("old", run_record(NAME)), ("new", failing_record())):
            (tmp_path / name).write_text(json.dumps(record))
        cli("compare", tmp_path / "old", tmp_path / "new", "--html", path)
    else:
        cli("analyze", "-i", shutil.copy(CHURN, tmp_path / NAME), "--trace-block-size", 16, "--html", path)
    page, loaded = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto(path.as_uri())
    assert page.inner_text("body").startswith(verdict)
    assert SHOWN in page.inner_text("body")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * charts
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert [url for url in loaded if not url.startswith("data:")] == [path.as_uri()]


def test_markdown_keeps_names_as_text():
    page = MarkdownIt("commonmark").enable("table").render(markdown(run_report(typed(failing_record()))))
    assert page.startswith("<h2>FAILED on vLLM 0.35.0: 1 failed, 1 passed</h2>")
    assert "<td>&lt;img src=x onerror=document.title='ran'&gt; | **b** [a](b) $\\x$" in page
    assert not any(tag in page for tag in ("<img", "<strong", "<a "))


def test_the_terminal_gets_no_control_characters_and_weightless_times_are_labelled():
    text = "\n".join(terminal_lines(run_report(typed(failing_record()))))
    assert ("\x1b" in text, "2 of 3" in text, "p50/p90/p99: engine overhead (no weights)" in text) == (
        False,
        True,
        True,
    )


def test_a_deployment_is_shown_with_its_ranks_and_tiers():
    record = run_record()
    (case,) = record["cases"].values()
    tier = {"kind": "offload", "version": "0.35.0", "chunk_size": 16, "num_chunks": 100}
    groups = [{"kind": "full_attention", "block_size": 16}]
    case["layout"] = {"groups": groups, "block_size": 16, "num_blocks": 400, "ranks": 2, "tiers": [tier]}
    case["deployment"] = {"flags": [], "notes": [], "settings": {}, "rules": "0.35.0"}
    assert "| 2 ranks, CPU tier |" in " ".join(markdown(run_report(typed(record))).split())
