"""The user's list of failures to expect."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kvconform.engines.target import Target
from kvconform.errors import InputError
from kvconform.support.documents import suggestion, validated
from kvconform.support.places import CHECKS
from kvconform.support.yaml_files import read_yaml


@dataclass(frozen=True)
class Deviation:
    check: str
    case: str
    vllm: SpecifierSet | None
    lmcache: SpecifierSet | None
    reason: str

    def covers(self, check: str, case: str, target: Target | None) -> bool:
        versions = (self.vllm, target and target.vllm), (self.lmcache, target and target.lmcache)
        return (
            check == self.check
            and fnmatchcase(case, self.case)
            and all(
                wanted is None or (version and wanted.contains(version, prereleases=True))
                for wanted, version in versions
            )
        )


def check_names() -> list[str]:
    sources = "".join(path.read_text(encoding="utf-8") for path in sorted(CHECKS.glob("test_*.py")))
    return re.findall(r"^def (test_\w+)", sources, re.MULTILINE)


def load_deviations(path: Path) -> list[Deviation]:
    deviations, known = [], check_names()
    for index, entry in enumerate(validated(read_yaml(path), "known-deviations", path)["deviations"]):
        where = f"{path}: deviations.{index}"
        if entry["check"] not in known:
            raise InputError(
                f"{where}: no check is named {entry['check']!r}. {suggestion(entry['check'], known)}"
            )
        vllm, lmcache = (_version_range(entry.get(key), f"{where}.{key}") for key in ("vllm", "lmcache"))
        deviations.append(Deviation(entry["check"], entry.get("case", "*"), vllm, lmcache, entry["reason"]))
    return deviations


def _version_range(text: str | None, where: str) -> SpecifierSet | None:
    try:
        return None if text is None else SpecifierSet(f"=={text}" if text[0].isdigit() else text)
    except InvalidSpecifier:
        raise InputError(f"{where}: {text!r} is not a version range such as '>=0.20,<0.23'") from None
