"""The sides of a gate, and how the arguments OLD and NEW are parsed into them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.cases.loading import case_paths, load_cases
from kvconform.clients.http import base_url
from kvconform.deployments.serving import ExtraFlags
from kvconform.errors import InputError
from kvconform.installation.builds import parse_build
from kvconform.installation.images import require_release
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record
from kvconform.releases import parse_version
from kvconform.support.files import user_path

_WITH_LMCACHE = re.compile(r"(.+?)\s*,\s*(?:(?:lmcache==)?(v?\d[\w.+!]*))?", re.IGNORECASE)
_DEPLOYMENT_SUFFIXES = (".yaml", ".yml", ".sh", ".bash", ".slurm", ".sbatch")


@dataclass(frozen=True)
class EngineSide:
    """A side of a gate on which the checks are run. Exactly one of `vllm`, `python` and `url` is set."""

    vllm: str | None = None
    python: str | None = None
    url: str | None = None
    lmcache: str | None = None
    arguments: tuple[str, ...] = ()
    """Serve flags for this side alone."""
    wheel: str | None = None
    """A wheel of the release `vllm`, to install instead of the one on the package index."""
    deployment: Path | None = None
    """A deployment file to read instead of the one that the cases name."""

    @property
    def release(self) -> str:
        """Return the release as it is written on the command line, such as "0.32.0,0.5.7"."""
        return ",".join(filter(None, [self.vllm, self.lmcache]))

    @property
    def name(self) -> str:
        """Return a name for messages, which holds no address or path."""
        if self.vllm:
            engine = f"vLLM {self.vllm}"
        elif self.url:
            engine = "a running server"
        else:
            engine = "an existing environment"
        return f"{engine} with LMCache {self.lmcache}" if self.lmcache else engine


@dataclass(frozen=True)
class RecordedSide:
    """A side of a gate that is a stored run record, so that nothing is run for it."""

    path: Path
    record: RunRecord

    @property
    def name(self) -> str:
        return self.record.engine_name


Side = EngineSide | RecordedSide


def with_arguments(side: Side, arguments: Sequence[str], option: str) -> Side:
    """Return the side with serve flags of its own. `option` names their source in error messages."""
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
    """Return the side with a deployment file of its own. `option` names its source in error messages."""
    if file and (not isinstance(side, EngineSide) or side.url):
        raise InputError(f"{option} is for a side that kvconform starts, and not for a URL or a record")
    return replace(side, deployment=file) if file and isinstance(side, EngineSide) else side


def parse_side(text: str, lmcache: str | None, cases: Sequence[str] = ()) -> Side:
    """Parse the argument OLD or NEW.

    `lmcache` is the LMCache release for a side that names none. `cases` say how a deployment file is read.
    """
    if (pair := _WITH_LMCACHE.fullmatch(text.strip())) and not user_path(text).exists():
        text, lmcache = pair[1], pair[2] or lmcache
    if lmcache:
        lmcache = str(parse_version(lmcache))
    path = user_path(text)
    if re.fullmatch(r"[\w.-]+:\d+(/v1)?/?", text):
        return EngineSide(url=base_url(text), lmcache=lmcache)
    if build := parse_build(text):
        return EngineSide(build.version, lmcache=lmcache, wheel=build.wheel)
    if "://" in text:
        return EngineSide(url=base_url(text), lmcache=lmcache)
    if not (text and path.exists()):
        raise InputError(
            f"{text!r} is not a file. Give a file, a vLLM release such as 0.35.0, a vLLM and LMCache pair "
            "such as 0.32.0,0.5.7.post1, an image, a git ref or a URL."
        )
    if path.is_dir() or re.fullmatch(r"python[\d.]*", path.name):
        return EngineSide(python=str(path.absolute()), lmcache=lmcache)
    if path.suffix.lower() in _DEPLOYMENT_SUFFIXES:
        return EngineSide(_release_in(path, cases), lmcache=lmcache, deployment=path)
    return RecordedSide(path, load_record(path))


def _release_in(file: Path, cases: Sequence[str]) -> str:
    """Return the vLLM release of the image that a deployment file names."""
    image = next(case.image for case in load_cases(case_paths(cases, Path()), file) if case.deployment_file)
    other_way = "Use the release as OLD or NEW, and pass the file to --old-deployment or --new-deployment."
    if not image:
        raise InputError(f"{file} names no image. Give its release. {other_way}")
    try:
        return require_release(image)
    except InputError as error:
        raise InputError(f"{file}: {error} {other_way}") from None
