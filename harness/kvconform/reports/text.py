"""A report for a terminal, and as Markdown."""

import re

from tabulate import tabulate

from kvconform.reports.model import Report


def printable(text: str) -> str:
    """Without the control characters by which a name could move the cursor or start a line of its own."""
    return "".join(character if character.isprintable() else " " for character in text)


def terminal_lines(report: Report) -> list[str]:
    lines = [printable(report.verdict)]
    for table in report.tables:
        if table.rows and table.in_terminal:
            rows = [list(map(printable, row)) for row in table.rows]
            body = tabulate(rows, list(map(printable, table.columns)), "plain", disable_numparse=True)
            lines += ["", table.title, *(f"  {line}" for line in body.splitlines())]
    return [*lines, "", *map(printable, report.notes)] if report.notes else lines


def _literal(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~#$!@:]", r"\\\g<0>", text)
    return "<br>".join(map(printable, escaped.splitlines()))


def markdown(report: Report) -> str:
    lines = [f"## {_literal(report.verdict)}"]
    for table in report.tables:
        if table.rows:
            header, *rows = [" | ".join(map(_literal, row)) for row in (table.columns, *table.rows)]
            lines += ["", f"### {table.title}", "", f"| {header} |", "|---" * len(table.columns) + "|"]
            lines += [f"| {row} |" for row in rows]
    return "\n".join([*lines, "", *(f"- {_literal(note)}" for note in report.notes)]).rstrip() + "\n"
