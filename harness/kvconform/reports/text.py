"""Rendering a report for a terminal and as Markdown."""

import re

from tabulate import tabulate

from kvconform.reports.model import FOLD_TITLE, Report, Table


def replace_unprintable(text: str) -> str:
    """Replace unprintable characters with spaces, so that a name cannot move the cursor or start a line."""
    return "".join(character if character.isprintable() else " " for character in text)


def terminal_lines(report: Report) -> list[str]:
    def table_lines(table: Table) -> list[str]:
        if not (table.rows and table.in_terminal):
            return []
        rows = [list(map(replace_unprintable, row)) for row in table.rows]
        body = tabulate(rows, list(map(replace_unprintable, table.columns)), "plain", disable_numparse=True)
        return [replace_unprintable(table.title), *(f"  {line}".rstrip() for line in body.splitlines())]

    summary, findings, scope, notes = (
        [replace_unprintable(str(line)) for line in lines]
        for lines in (report.summary, report.findings, report.scope, report.notes)
    )
    parts = [
        summary,
        *map(table_lines, report.lead),
        findings,
        scope,
        *map(table_lines, (*report.tables, *report.folded)),
        notes,
    ]
    return [replace_unprintable(report.verdict), *(line for part in parts if part for line in ("", *part))]


def _escape(text: str) -> str:
    """Escape text so that Markdown shows it literally."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~#$!@:]", r"\\\g<0>", text)
    return "<br>".join(map(replace_unprintable, escaped.splitlines()))


def _markdown_table(table: Table) -> str:
    if not table.rows:
        return ""
    header, *rows = [f"| {' | '.join(map(_escape, row))} |" for row in (table.columns, *table.rows)]
    return "\n".join([f"### {_escape(table.title)}", "", header, "|---" * len(table.columns) + "|", *rows])


def markdown(report: Report) -> str:
    rest = [*map(_markdown_table, report.folded), "\n".join(f"- {_escape(note)}" for note in report.notes)]
    parts = [
        f"## {_escape(report.verdict)}",
        *map(_escape, report.summary),
        *map(_markdown_table, report.lead),
        *(_escape(str(line)) for line in report.findings),
        *map(_escape, report.scope),
        *map(_markdown_table, report.tables),
        *([f"<details><summary>{FOLD_TITLE}</summary>", *rest, "</details>"] if report.folded else rest),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
