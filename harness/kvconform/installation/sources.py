"""Packs vLLM's source into a wheel without kernels. None of the source's build scripts is run."""

import csv
import hashlib
import io
import os
import re
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from email.parser import HeaderParser
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from kvconform.errors import InputError
from kvconform.releases import TESTED_VLLM, parse_version
from kvconform.support import limits
from kvconform.support.directories import build_once, cache_dir
from kvconform.support.files import files_under, reading, text_lines
from kvconform.support.progress import say

_NEEDED_FOLDERS = ("vllm", "requirements")
_NOT_ON_PYPI = ("flashinfer-cubin", "flashinfer-jit-cache")
_BUILD_OUTPUTS = re.compile(r"\.(pyc|so)$|^vllm/(_version\.py|vllm-rs)$")
_GIT_DESCRIBE = re.compile(r"v(.+)-(\d+)-g[0-9a-f]+")
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_WHEEL = "Wheel-Version: 1.0\nGenerator: kvconform\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def is_checkout(folder: Path) -> bool:
    return (folder / "vllm" / "__init__.py").is_file() and (folder / "requirements").is_dir()


def wheel_of_checkout(folder: Path, version: str | None = None) -> Path:
    """Return a wheel of a checkout as it is now, including uncommitted changes."""
    if not is_checkout(folder):
        raise InputError("this is not vLLM's source, which has the folders vllm and requirements")
    paths = {path.relative_to(folder).as_posix(): path for path in files_under(folder / "vllm")}
    with reading(folder):
        files = {
            name: path.read_bytes()
            for name, path in paths.items()
            if path.is_file() and not _BUILD_OUTPUTS.search(name)
        }
    requirements = list(_requirements(folder / "requirements" / "cuda.txt"))
    digest = hashlib.sha256(repr(requirements).encode())
    for name, content in files.items():
        digest.update(f"{name} {len(content)} ".encode() + content)
    version = f"{version or _version_in(folder)}+source.g{digest.hexdigest()[:10]}"
    name = f"vllm-{version}-py3-none-any.whl"
    built = build_once(
        cache_dir("builds", version), lambda to: _write_wheel(to / name, version, requirements, files)
    )
    return built / name


def wheel_of_archive(path: Path, version: str | None = None) -> Path:
    """Return a wheel of the source in a tar archive, such as an sdist."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with reading(path), tarfile.open(path) as archive:
                archive.extractall(scratch, _needed_members(archive), filter="data")
        except tarfile.TarError as error:
            raise InputError(f"{path}: cannot be unpacked: {str(error).splitlines()[0]}") from None
        return wheel_of_checkout(next(Path(scratch).iterdir(), Path(scratch)), version)


def _needed_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield the members of an archive that the wheel needs, and raise if the archive is too large."""
    size = 0
    for member in archive:
        size += member.size
        if size > limits.SOURCE_BYTES:
            raise InputError(f"the source archive is over the limit of {limits.SOURCE_BYTES:,} bytes")
        if Path(member.name).parts[1:2] in [(name,) for name in (*_NEEDED_FOLDERS, "PKG-INFO")]:
            yield member


def wheel_of_ref(repository: str, ref: str) -> Path:
    """Fetch a branch, a tag, a commit or a ref such as refs/pull/123/head, and return its wheel."""
    if ref.startswith("-") or repository.startswith("-"):
        raise InputError("a git repository or ref cannot begin with a dash")
    # The URL is not stored in the clone, since it may hold a token.
    clone = cache_dir("git", hashlib.sha256(repository.encode()).hexdigest()[:16])
    clone.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{clone}.lock"):
        say(f"fetching {ref}")
        _git(clone, "init", "--bare", "--quiet")
        fetch = ("fetch", "--quiet", "--force", "--no-write-fetch-head", repository)
        _git(clone, *fetch, "refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*")
        if (
            ref == "HEAD"
            or ref.startswith("refs/")
            or not _git(clone, "rev-parse", "--verify", f"{ref}^{{commit}}", may_fail=True)
        ):
            _git(clone, *fetch, f"{ref}:refs/wanted")
            ref = "refs/wanted"
        return wheel_of_local_ref(clone, ref)


def wheel_of_local_ref(repository: Path, ref: str) -> Path:
    """Return a wheel of a ref in a local repository, without changing the repository."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "source.tar")
        _git(
            repository,
            "archive",
            "--prefix=source/",
            f"--output={archive}",
            "--end-of-options",
            ref,
            *_NEEDED_FOLDERS,
        )
        return wheel_of_archive(archive, _version_at(repository, ref))


def _git(folder: Path, *arguments: str, may_fail: bool = False) -> str:
    try:
        result = subprocess.run(
            ["git", "-C", folder, *arguments],
            capture_output=True,
            text=True,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
        )
    except FileNotFoundError:
        raise InputError(
            "a git ref or checkout needs the program git. Install it, or give a wheel."
        ) from None
    if result.returncode and not may_fail:
        raise InputError(f"git failed: {_CREDENTIALS.sub('', result.stderr.strip().partition(chr(10))[0])}")
    return "" if result.returncode else result.stdout.strip()


def _version_in(folder: Path) -> str:
    if (folder / "PKG-INFO").is_file():
        return parse_version(
            HeaderParser().parsestr("".join(text_lines(folder / "PKG-INFO"))).get("Version", "")
        ).public
    return (
        _version_at(folder, "HEAD") if (folder / ".git").exists() else _dev_version_after(TESTED_VLLM[-1], 0)
    )


def _version_at(repository: Path, ref: str) -> str:
    """Return the version of a git ref.

    With no tag in its history, it counts as newer than any known release.
    """
    described = _git(repository, "describe", "--tags", "--long", "--match", "v[0-9]*", ref, may_fail=True)
    if not (found := _GIT_DESCRIBE.fullmatch(described)):
        return _dev_version_after(TESTED_VLLM[-1], 0)
    return _dev_version_after(found[1], int(found[2])) if int(found[2]) else parse_version(found[1]).public


def _dev_version_after(release: str, commits: int) -> str:
    """Return the development version that comes `commits` commits after a release."""
    last = parse_version(release)
    micro = last.micro if last.is_prerelease else last.micro + 1
    return f"{last.major}.{last.minor}.{micro}.dev{commits}"


def _requirements(path: Path, depth: int = 0) -> Iterator[str]:
    """Yield the requirements in a requirements file and in the files that it includes."""
    for line in text_lines(path):
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if line.startswith("-r ") and depth < limits.NESTING:
            yield from _requirements(path.parent / line[3:].strip(), depth + 1)
        elif line and not line.startswith(("-", *_NOT_ON_PYPI)):
            yield line


def _write_wheel(path: Path, version: str, requirements: list[str], files: dict[str, bytes]) -> None:
    headers = ["Metadata-Version: 2.1", "Name: vllm", f"Version: {version}"]
    dist_info = f"vllm-{version}.dist-info"
    texts = {
        "vllm/_version.py": f"__version__ = version = {version!r}\n"
        f"__version_tuple__ = version_tuple = {Version(version).release!r}\n",
        f"{dist_info}/METADATA": "\n".join(
            [*headers, *(f"Requires-Dist: {line}" for line in requirements), ""]
        ),
        f"{dist_info}/WHEEL": _WHEEL,
    }
    record = io.StringIO()
    csv.writer(record).writerows((name, "", "") for name in (*files, *texts, f"{dist_info}/RECORD"))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in {**files, **texts, f"{dist_info}/RECORD": record.getvalue()}.items():
            wheel.writestr(name, content)
