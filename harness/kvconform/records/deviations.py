"""Known deviations: the user's list of check failures to expect."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kvconform.records.ranges import ReleaseRange, releases_in
from kvconform.support.documents import validate_document
from kvconform.support.yaml_files import read_yaml


@dataclass(frozen=True)
class Deviation:
    """A check that is expected to fail on some cases, for a range of releases."""

    check: str
    case: str
    releases: ReleaseRange
    reason: str

    def matches(self, check: str, case: str) -> bool:
        """Return whether the deviation is about this check on this case."""
        return check == self.check and fnmatchcase(case, self.case)


def load_deviations(path: Path) -> list[Deviation]:
    entries = validate_document(read_yaml(path), "known-deviations", path)["deviations"]
    return [
        Deviation(
            entry["check"],
            entry.get("case", "*"),
            releases_in(entry, f"{path}: deviations.{index}"),
            entry["reason"],
        )
        for index, entry in enumerate(entries)
    ]
