"""The version ranges to which an entry of a policy or of the known deviations applies."""

from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kvconform.errors import InputError
from kvconform.support.documents import Document


@dataclass(frozen=True)
class ReleaseRange:
    """A range of vLLM versions and a range of LMCache versions. None matches any version."""

    vllm: SpecifierSet | None
    lmcache: SpecifierSet | None

    def includes(self, vllm: str | None, lmcache: str | None) -> bool:
        return all(
            wanted is None or (version and wanted.contains(version, prereleases=True))
            for wanted, version in ((self.vllm, vllm), (self.lmcache, lmcache))
        )


def releases_in(entry: Document, where: str) -> ReleaseRange:
    """Read the `vllm` and `lmcache` ranges of an entry. `where` names the entry in error messages."""
    return ReleaseRange(*(_range(entry.get(key), f"{where}.{key}") for key in ("vllm", "lmcache")))


def _range(text: str | None, where: str) -> SpecifierSet | None:
    try:
        return None if text is None else SpecifierSet(f"=={text}" if text[0].isdigit() else text)
    except InvalidSpecifier:
        raise InputError(f"{where}: {text!r} is not a version range such as '>=0.20,<0.23'") from None
