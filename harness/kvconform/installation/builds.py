"""Resolves the user's name for a vLLM build: a release, an image, a wheel, a checkout or a git ref."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from kvconform.errors import InputError
from kvconform.installation import images, sources
from kvconform.releases import TESTED_VLLM, parse_version
from kvconform.support.files import user_path

_RELEASE = re.compile(r"(?:vllm==)?(v?\d[\w.+!]*)", re.IGNORECASE)
_GIT = re.compile(r"git\+(?P<repository>\w+://[^/]*/[^@]+)(?:@(?P<ref>.+))?")
_FILE_SUFFIXES = (".json", ".gz", ".yaml", ".yml", ".sh")
_ARCHIVES = (".tar.gz", ".tgz")


@dataclass(frozen=True)
class Build:
    """A vLLM build to install: its version, and its wheel unless it is an official release."""

    version: str
    wheel: str | None = None
    """The wheel's path or URL. None means the release on the package index."""


def parse_build(text: str) -> Build | None:
    """Return the build that `text` names, or None if it names no build.

    Source code is packed into a wheel here, which takes seconds.
    """
    text = text.strip()
    if git_url := _GIT.fullmatch(text):
        return _build_from_wheel(str(sources.wheel_of_ref(git_url["repository"], git_url["ref"] or "HEAD")))
    if "://" in text:
        return _build_from_wheel(text) if text.endswith(".whl") else None
    # A file's name can begin with a digit too, as in 12g.yaml.
    is_a_file = text.lower().endswith(_FILE_SUFFIXES) or user_path(text).is_file()
    if (release := _RELEASE.fullmatch(text)) and not is_a_file:
        return Build(str(parse_version(release[1])))
    path = user_path(text)
    folder, _, ref = text.rpartition("@")
    if text.endswith(".whl") and path.is_file():
        return _build_from_wheel(str(path.absolute()))
    if text.endswith(_ARCHIVES) and path.is_file():
        return _build_from_wheel(str(sources.wheel_of_archive(path)))
    if text and sources.is_checkout(path):
        return _build_from_wheel(str(sources.wheel_of_checkout(path)))
    if folder and not path.exists() and (user_path(folder) / ".git").exists():
        return _build_from_wheel(str(sources.wheel_of_local_ref(user_path(folder).absolute(), ref)))
    return Build(images.require_release(text)) if images.is_image(text) and not path.exists() else None


def require_build(text: str) -> Build:
    """Return the build that `text` names, or raise an `InputError`."""
    if build := parse_build(text):
        return build
    raise InputError(
        f"{text!r} is not a release number, such as {TESTED_VLLM[-1]}, nor an image, a wheel, "
        "a checkout or a git ref"
    )


def _build_from_wheel(location: str) -> Build:
    file = unquote(Path(location).name)
    try:
        name, version, _, _ = parse_wheel_filename(file)
    except InvalidWheelFilename:
        raise InputError(
            f"{file}: not a valid wheel file name. Restore the name that it was built with."
        ) from None
    if name != "vllm":
        raise InputError(f"{file}: this is not a wheel of vLLM")
    return Build(str(version), location)
