"""The user's list of failures to expect."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kvconform.errors import InputError
from kvconform.support.documents import validated
from kvconform.support.yaml_files import read_yaml
from kvconform.targets.choice import Choice


@dataclass(frozen=True)
class Deviation:
    check: str
    case: str
    vllm: SpecifierSet | None
    lmcache: SpecifierSet | None
    reason: str

    def names(self, check: str, case: str) -> bool:
        return check == self.check and fnmatchcase(case, self.case)

    def holds_for(self, choice: Choice | None) -> bool:
        versions = (self.vllm, choice and choice.vllm), (self.lmcache, choice and choice.lmcache)
        return all(
            wanted is None or (version and wanted.contains(version, prereleases=True))
            for wanted, version in versions
        )


def load_deviations(path: Path) -> list[Deviation]:
    deviations = []
    for index, entry in enumerate(validated(read_yaml(path), "known-deviations", path)["deviations"]):
        where = f"{path}: deviations.{index}"
        vllm, lmcache = (_version_range(entry.get(key), f"{where}.{key}") for key in ("vllm", "lmcache"))
        deviations.append(Deviation(entry["check"], entry.get("case", "*"), vllm, lmcache, entry["reason"]))
    return deviations


def _version_range(text: str | None, where: str) -> SpecifierSet | None:
    try:
        return None if text is None else SpecifierSet(f"=={text}" if text[0].isdigit() else text)
    except InvalidSpecifier:
        raise InputError(f"{where}: {text!r} is not a version range such as '>=0.20,<0.23'") from None
