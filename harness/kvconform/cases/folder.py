"""Reading a case folder back from disk. kvconform wrote the folder, so a damaged file fails a check."""

import re
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from kvconform.cases.rows import CSV_COLUMNS, CaseRow, prompt_problem
from kvconform.errors import CheckFailure, InputError
from kvconform.support.documents import Document, parse_json, schema_problem
from kvconform.support.files import reading

PUBLIC_CSV = "public/frontier.csv"
MANIFEST = "public/manifest.json"
SUMMARY = "public/summary.json"
PRIVATE_JSONL = "private/real_requests.jsonl"
DATASET = "private/dataset.jsonl"
FILES = (PUBLIC_CSV, MANIFEST, SUMMARY, PRIVATE_JSONL, DATASET)

_PUBLIC_LINE = re.compile(
    r"(\d+\.\d{12}),([1-9]\d{0,17}),([1-9]\d{0,17}),(-?\d{1,4300}),((?:-?\d{1,4300}(?:\|-?\d{1,4300})*+)?)\|?"
)
_PRIVATE_KEYS = [field.name for field in fields(CaseRow)]
_PRIVATE_TYPES = [int, float, int, int, int, list, dict]


@dataclass(frozen=True)
class PublicRow:
    """One request as the public CSV file lists it."""

    arrived_at: str
    input_length: int
    output_length: int
    session_id: int
    block_ids: list[int]


@dataclass(frozen=True)
class CaseFolder:
    """A case's requests on disk: `public/` has their lengths and block ids, and `private/` their prompts."""

    root: Path

    def text(self, name: str) -> str:
        try:
            with reading(self.root / name):
                return (self.root / name).read_bytes().decode()
        except InputError as error:
            raise CheckFailure(str(error)) from None

    def json_lines(self, name: str) -> list[Document]:
        return [
            self._parse_object(line, f"{name}, line {number}")
            for number, line in enumerate(self._lines(name), 1)
        ]

    @cached_property
    def manifest(self) -> Document:
        return self._read_validated(MANIFEST, "manifest")

    @cached_property
    def summary(self) -> Document | None:
        return self._read_validated(SUMMARY, "summary") if (self.root / SUMMARY).exists() else None

    @cached_property
    def public_rows(self) -> list[PublicRow]:
        header, *lines = self._lines(PUBLIC_CSV)
        if header != ",".join(CSV_COLUMNS) or not lines:
            raise CheckFailure(
                f"{PUBLIC_CSV}: expected the header {','.join(CSV_COLUMNS)} and at least one row, "
                "with LF line endings"
            )
        rows = []
        for number, line in enumerate(lines, 2):
            if not (cells := _PUBLIC_LINE.fullmatch(line)):
                raise CheckFailure(
                    f"{PUBLIC_CSV}, line {number}: expected a time, three whole numbers and block ids"
                )
            ids = [int(part) for part in cells[5].split("|") if part]
            rows.append(PublicRow(cells[1], int(cells[2]), int(cells[3]), int(cells[4]), ids))
        return rows

    @cached_property
    def rows(self) -> list[CaseRow]:
        rows = []
        for number, row in enumerate(self.json_lines(PRIVATE_JSONL), 1):
            if list(row) != _PRIVATE_KEYS or list(map(type, row.values())) != _PRIVATE_TYPES:
                raise CheckFailure(
                    f"{PRIVATE_JSONL}, line {number}: expected the v1 fields {', '.join(_PRIVATE_KEYS)}"
                )
            if problem := prompt_problem(row["body"]):
                raise CheckFailure(f"{PRIVATE_JSONL}, line {number}: {problem}")
            if not set(map(type, row["runtime_block_ids"])) <= {int}:
                raise CheckFailure(f"{PRIVATE_JSONL}, line {number}: a block id is not a whole number")
            rows.append(CaseRow(**row))
        return rows

    def _lines(self, name: str) -> list[str]:
        *lines, rest = self.text(name).split("\n")
        if rest or not lines:
            raise CheckFailure(f"{name}, line {len(lines) + 1}: the file is empty or cut short")
        return lines

    def _parse_object(self, text: str, where: str) -> Document:
        try:
            value = parse_json(text, where)
        except InputError as error:
            raise CheckFailure(str(error)) from None
        if not isinstance(value, dict):
            raise CheckFailure(f"{where}: not a JSON object")
        return value

    def _read_validated(self, name: str, schema: str) -> Document:
        document = self._parse_object(self.text(name), name)
        if problem := schema_problem(document, schema):
            raise CheckFailure(f"{name}: {problem}")
        return document


def case_folders(root: Path) -> list[CaseFolder]:
    """Return `root` if it is a case folder, and the case folders that a matrix wrote into it."""

    def has_case_files(path: Path) -> bool:
        return any((path / name).exists() for name in FILES)

    with reading(root):
        subfolders = [
            path for path in sorted(root.iterdir()) if path.is_dir() and not path.name.startswith(".")
        ]
    # Next to intact cases, a folder with an empty public/ or private/ counts as a case that lost its files.
    found = [path for path in subfolders if (path / "public").is_dir() or (path / "private").is_dir()]
    if not (has_case_files(root) or any(map(has_case_files, found))):
        raise InputError(
            f"{root}: not a case folder. Neither it nor a folder in it has {MANIFEST}. "
            "Give the --output-root of `kvconform materialize`."
        )
    if has_case_files(root):
        found.insert(0, root)
    return [CaseFolder(path) for path in found]
