"""What OLD and NEW can be."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.cases.loading import case_paths, load_cases
from kvconform.clients.http import base_url
from kvconform.deployments.serving import ExtraFlags
from kvconform.errors import InputError
from kvconform.installation.builds import build_in
from kvconform.installation.images import release_of
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record
from kvconform.releases import parse_version
from kvconform.support.files import user_path

_WITH_LMCACHE = re.compile(r"(.+?)\s*,\s*(?:(?:lmcache==)?(v?\d[\w.+!]*))?", re.IGNORECASE)
_DEPLOYMENT_SUFFIXES = (".yaml", ".yml", ".sh", ".bash", ".slurm", ".sbatch")


@dataclass(frozen=True)
class EngineSide:
    """One of the first three is set."""

    vllm: str | None = None
    python: str | None = None
    url: str | None = None
    lmcache: str | None = None
    arguments: tuple[str, ...] = ()
    """Serve flags for this side alone."""
    wheel: str | None = None
    """Of that release, in place of the package index's."""
    deployment: Path | None = None
    """In place of the file that the cases name."""

    @property
    def release(self) -> str:
        """As a command line names it."""
        return ",".join(filter(None, [self.vllm, self.lmcache]))

    @property
    def name(self) -> str:
        """Without an address or a path."""
        what = (
            f"vLLM {self.vllm}"
            if self.vllm
            else "a running server"
            if self.url
            else "an existing environment"
        )
        return f"{what} with LMCache {self.lmcache}" if self.lmcache else what


@dataclass(frozen=True)
class RecordedSide:
    path: Path
    record: RunRecord

    @property
    def name(self) -> str:
        return self.record.engine_name


Side = EngineSide | RecordedSide


def with_arguments(side: Side, arguments: Sequence[str], option: str) -> Side:
    if not arguments:
        return side
    if not isinstance(side, EngineSide) or side.url:
        raise InputError(f"{option} is for a side that kvconform starts, and not for a URL or a record")
    try:
        ExtraFlags.parse(arguments, Path.cwd())
    except InputError as error:
        raise InputError(str(error).replace("--vllm-arg", option, 1)) from None
    return replace(side, arguments=tuple(arguments))


def with_deployment(side: Side, file: Path | None, option: str) -> Side:
    if file and (not isinstance(side, EngineSide) or side.url):
        raise InputError(f"{option} is for a side that kvconform starts, and not for a URL or a record")
    return replace(side, deployment=file) if file and isinstance(side, EngineSide) else side


def parse_side(text: str, lmcache: str | None, cases: Sequence[str] = ()) -> Side:
    """`lmcache` is for a side that names none. `cases` say how a deployment file is read."""
    if (pair := _WITH_LMCACHE.fullmatch(text.strip())) and not user_path(text).exists():
        text, lmcache = pair[1], pair[2] or lmcache
    lmcache, path = lmcache and str(parse_version(lmcache)), user_path(text)
    if re.fullmatch(r"[\w.-]+:\d+(/v1)?/?", text):
        return EngineSide(url=base_url(text), lmcache=lmcache)
    if build := build_in(text):
        return EngineSide(build.version, lmcache=lmcache, wheel=build.wheel)
    if "://" in text:
        return EngineSide(url=base_url(text), lmcache=lmcache)
    if not (text and path.exists()):
        raise InputError(
            f"{text!r} is no file, and no release such as 0.35.0, pair such as 0.32.0,0.5.7.post1, image, "
            "git ref or URL"
        )
    if path.is_dir() or re.fullmatch(r"python[\d.]*", path.name):
        return EngineSide(python=str(path.absolute()), lmcache=lmcache)
    if path.suffix.lower() in _DEPLOYMENT_SUFFIXES:
        return EngineSide(_release_in(path, cases), lmcache=lmcache, deployment=path)
    return RecordedSide(path, load_record(path))


def _release_in(file: Path, cases: Sequence[str]) -> str:
    image = next(case.image for case in load_cases(case_paths(cases, Path()), file) if case.deployment_file)
    other_way = "That is then the side, and --old-deployment or --new-deployment takes the file."
    if not image:
        raise InputError(f"{file} names no image. Give its release. {other_way}")
    try:
        return release_of(image)
    except InputError as error:
        raise InputError(f"{file}: {error} {other_way}") from None
