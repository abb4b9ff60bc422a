from pathlib import Path

from kvconform.reports.model import Report
from kvconform.reports.text import markdown
from kvconform.support.outputs import write_text


def write_reports(report: Report, html_path: Path | None, markdown_path: Path | None) -> None:
    if html_path:
        from kvconform.reports.page import html  # matplotlib takes a second to import

        write_text(html_path, html(report))
    if markdown_path:
        write_text(markdown_path, markdown(report))
