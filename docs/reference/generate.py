"""Write the pages of the reference that come from the parsers, the schemas and the checks' docstrings."""

import argparse
import ast
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kvconform.cli import parsers
from kvconform.cli.help import GROUPS
from kvconform.support.directories import CHECKS
from kvconform.support.documents import Document, schema

_NOTICE = "<!-- docs/reference/generate.py writes this page. Change its source, and run that script. -->"
_SCHEMAS = {
    "case": "Case file",
    "policy": "Policy",
    "known-deviations": "Known deviations",
    "model-profile": "Model profile",
}
# A guide has the keys under these, with examples.
_NOT_EXPANDED = ("source", "engine.hardware", "engine.cache", "latency.budgets", "config", "weights")
_LISTED_BY_NAME = ("matrix", "synthesize", "decode_pool")
_TYPES = {"integer": "whole number", "string": "text", "array": "list", "object": "mapping"}
_CHECK_SECTIONS = {
    "folder": "Case folders",
    "snapshot": "Snapshots",
    "prompts": "Prompts",
    "scheduler_log": "A recorded log",
    "requests": "Sequential requests",
    "liveness": "The lower bound",
    "boundaries": "The boundary sweep",
    "server": "Any server",
    "concurrency": "Concurrent requests",
    "shadow_kv": "The shadow KV",
    "latency": "Latency",
    "lmcache": "CPU tiers",
    "leaks": "Locks in LMCache",
    "events": "KV events",
    "isolation": "What is never shared",
    "load": "Under load",
}
_ABOUT_CHECKS = """\
A test id is a check and a case, such as `test_manifest_hashes[qwen30-trace-chat-tp2]`. A check that needs
something that you did not name, such as an engine, is *left out*, and the summary says how to include it.
A *skip* means that a check applies and could not be done, and it gives the reason. Many checks apply one of
[the invariants](../concepts/overview.md#the-invariants). Each has been seen to fail, on a damaged file or a
deliberately wrong engine. You can add [your own](../guides/own-checks.md)."""


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    parts = {"commands.md": _commands(), "keys.md": _keys(), "checks.md": _checks()}
    return {name: "\n\n".join([_NOTICE, *filter(None, blocks)]) + "\n" for name, blocks in parts.items()}


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if cells else ""


def _commands() -> Iterator[str]:
    yield "# Commands"
    by_name = parsers()[1]
    for group, names in GROUPS.items():
        yield f"## {group}"
        for name in names:
            yield from _command(by_name[name])


def _command(parser: argparse.ArgumentParser) -> Iterator[str]:
    note, _, example = (parser.epilog or "").partition("example:")
    yield f"### {parser.prog}"
    yield f"{parser.description}\n{note}".strip()
    yield f"```sh\n{example.strip()}\n```"
    # argparse has no public way to list a parser's arguments.
    actions = [one for one in parser._actions if one.dest != "help" and one.help != argparse.SUPPRESS]
    groups = [one for one in actions if isinstance(one, argparse._SubParsersAction)]
    arguments = [one for one in actions if one not in groups]
    yield _table(("Argument", "Meaning"), ((_usage(one), _meaning(one)) for one in arguments))
    for group in groups:
        for child in group.choices.values():
            yield from _command(child)


def _usage(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    if action.nargs in ("+", "*"):
        value += " ..."
    return ", ".join(f"`{f'{name} {value}'.strip()}`" for name in action.option_strings or [""])


def _meaning(action: argparse.Action) -> str:
    sentences = [(action.help or "") % vars(action)]
    if action.choices:
        sentences.append(f"One of {_listed(action.choices)}.")
    if action.required and action.option_strings:
        sentences.append("Required.")
    return " ".join(sentences)


def _listed(values: Iterable[object]) -> str:
    return ", ".join(f"`{one if isinstance(one, str) else json.dumps(one)}`" for one in values)


def _keys() -> Iterator[str]:
    yield "# Keys of the YAML files"
    yield "[Write cases](../guides/write-cases.md) has examples, and the keys of a case's `source`."
    for name, title in _SCHEMAS.items():
        yield f"## {title}"
        yield f"`schemas/{name}.schema.json` validates it."
        yield _table(("Key", "Value", "Meaning"), _key_rows(schema(name), ""))


def _key_rows(parent: Document, prefix: str) -> Iterator[tuple[str, str, str]]:
    for name, rules in parent.get("properties", {}).items():
        path = prefix + name
        # Where a description is the message for a wrong value, a title describes the key.
        meaning = rules.get("title") or rules.get("description", "")
        if "default" in rules:
            meaning += f" Default: {rules['default']}."
        if name in parent.get("required", ()):
            meaning += " Required."
        if path in _LISTED_BY_NAME:
            meaning += f" Its keys are {_listed(rules['properties'])}."
        yield f"`{path}`", _value(rules), meaning
        if path not in (*_NOT_EXPANDED, *_LISTED_BY_NAME):
            yield from _key_rows(rules.get("items", rules), f"{path}[]." if "items" in rules else f"{path}.")


def _value(rules: Document) -> str:
    if "const" in rules or "enum" in rules:
        return _listed(rules.get("enum") or [rules["const"]])
    if "enum" in rules.get("items", {}):
        return f"list of {_listed(rules['items']['enum'])}"
    if "$ref" in rules:
        return "mapping"
    kinds = rules.get("type", ["string", "object"])
    names = [kinds] if isinstance(kinds, str) else kinds
    return " or ".join(_TYPES.get(name, name) for name in names if name != "null")


def _checks() -> Iterator[str]:
    yield "# Checks"
    yield _ABOUT_CHECKS
    for name, title in _CHECK_SECTIONS.items():
        module = ast.parse((CHECKS / f"test_{name}.py").read_text())
        functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
        checks = [one for one in functions if one.name.startswith("test_")]
        yield f"## {title}"
        yield ast.get_docstring(module) or ""
        yield _table(("Check", "Rule"), ((f"`{one.name}`", ast.get_docstring(one) or "") for one in checks))


if __name__ == "__main__":
    for file_name, text in pages().items():
        Path(__file__).with_name(file_name).write_text(text)
