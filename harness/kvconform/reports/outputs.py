"""Writing a report to the HTML and Markdown files that the user asked for."""

from pathlib import Path

from kvconform.reports.model import Report
from kvconform.reports.text import markdown
from kvconform.support.outputs import write_together


def page_text(report: Report) -> str:
    """Render a report as an HTML page."""
    from kvconform.reports.page import html  # Importing matplotlib takes a second.

    return html(report)


def write_reports(report: Report, html_path: Path | None, markdown_path: Path | None) -> None:
    renderers = (html_path, page_text), (markdown_path, markdown)
    write_together({path: render(report) for path, render in renderers if path})
