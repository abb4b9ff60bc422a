"""Installs and removes the cached virtual environments, one for each vLLM build and LMCache release."""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import nullcontext
from datetime import datetime, timedelta
from pathlib import Path

import psutil
from filelock import FileLock, Timeout
from packaging.version import Version
from uv import find_uv_bin

from kvconform.errors import EngineError, InputError
from kvconform.releases import parse_version
from kvconform.support.directories import cache_dir
from kvconform.support.documents import Document, parse_json
from kvconform.support.files import file_sha256
from kvconform.support.installer import isolated_uv_folder, uv_environment
from kvconform.support.progress import ProgressMeter, ProgressStatus, say

# The first environment needs the most disk space, since later ones share the files of identical wheels.
FIRST_INSTALL_GB, FURTHER_INSTALL_GB = 8, 5
# These kernels and their compilers are not installed, because only a GPU would load them.
_GPU_ONLY = re.compile(
    r"(flashinfer-.*|nvidia-cutlass-dsl.*|nvidia-cudnn-frontend|nvidia-nvvm|nvidia-cuda-nvcc|nccl-extensions"
    r"|quack-kernels|tilelang|tokenspeed-.*|z3-solver|pynvvideocodec)=="
)
# torchcodec only decodes video and audio, and on a machine without FFmpeg its import crashes vLLM 0.25.0.
_NEEDS_FFMPEG = "torchcodec==0."
_NO_RELEASE = re.compile(r"there is no version of (vllm|lmcache)==")
_READY_MARKER = "kvconform-as-released"
# A release's companion packages, such as its kernels, can be uploaded a little after the release.
_UPLOADS_TRAIL_BY = timedelta(days=1)
_VERSIONS_SCRIPT = """
import json
from importlib.metadata import distributions
print(json.dumps({(found.metadata["Name"] or "").lower(): found.version for found in distributions()}))
"""


def _root() -> Path:
    return cache_dir("engines")


def _pins(vllm: str, lmcache: str | None) -> dict[str, Version]:
    return {name: parse_version(text) for name, text in (("vllm", vllm), ("lmcache", lmcache)) if text}


def environment_name(vllm: str, lmcache: str | None = None, wheel: str | None = None) -> str:
    """Return an environment's name. A wheel adds a hash, since two wheels of one version may differ."""
    name = "-".join(f"{name}-{version}" for name, version in _pins(vllm, lmcache).items())
    if wheel is None:
        return name
    digest = hashlib.sha256(wheel.encode()).hexdigest() if "://" in wheel else file_sha256(Path(wheel))
    return f"{name}-wheel-{digest[:8]}"


def free_gb() -> float:
    """Return the free space, in GB, on the disk that holds the environments."""
    _root().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(_root()).free / 1e9


def is_installed(vllm: str, lmcache: str | None = None, wheel: str | None = None) -> bool:
    return _is_ready(_root() / environment_name(vllm, lmcache, wheel))


def _is_ready(folder: Path) -> bool:
    return (folder / _READY_MARKER).exists() and (folder / "bin" / "python").exists()


def install(vllm: str, lmcache: str | None = None, wheel: str | None = None) -> Path:
    """Install an environment unless it exists, and return the path of its Python.

    If `wheel` is given, it is installed instead of the package index's vLLM.
    """
    pins = _pins(vllm, lmcache)
    folder = _root() / environment_name(vllm, lmcache, wheel)
    python = folder / "bin" / "python"
    _root().mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if _is_ready(folder):
            return python
        requirements = [f"{name}=={version}" for name, version in pins.items()]
        description = " with ".join(requirements)
        needed_gb = FURTHER_INSTALL_GB if any(_root().glob(f"*/{_READY_MARKER}")) else FIRST_INSTALL_GB
        if (free := free_gb()) < needed_gb:
            raise EngineError(
                f"{description} needs {needed_gb} GB, but the disk of kvconform's cache has "
                f"{free:.1f} GB free. "
                "`kvconform engines list` shows what can be removed, and KVCONFORM_CACHE moves the cache."
                f"\nThe environments are in {_root()}."
            )
        say(f"installing {description}. This takes a few minutes, but only the first time.")
        try:
            purpose = f"install {description}"
            uv_options = ("--python", str(python), "--only-binary", ",".join(pins))
            _run_uv(purpose, "venv", "--clear", "--python", sys.executable, str(folder))
            if wheel:
                wheel_requirement = f"vllm @ {wheel if '://' in wheel else Path(wheel).as_uri()}"
                date_options = _wheel_date_options(purpose, pins, *uv_options)
            else:
                wheel_requirement = None
                date_options = _release_date_options(purpose, requirements, *uv_options)
            # The full set is resolved, so that versions and conflicts are those of a GPU server.
            locked = _resolve(
                purpose, [wheel_requirement or requirements[0], *requirements[1:]], *uv_options, *date_options
            )
            to_install = [
                wheel_requirement if wheel_requirement and pin.startswith("vllm==") else pin
                for pin in _pins_in(locked)
                if not (_GPU_ONLY.match(pin) or pin.startswith(_NEEDS_FFMPEG))
            ]
            _run_uv(purpose, "pip", "install", "--no-deps", *uv_options, *to_install)
            (folder / _READY_MARKER).touch()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return python


def releases_between(package: str, first: str, last: str) -> list[str]:
    """Return the releases strictly between `first` and `last` that have a wheel, oldest first.

    uv does the listing, so it comes from the same index as an installation would.
    """
    purpose = f"list the releases of {package}"
    versions = [last]
    options = ("--no-deps", "--python", sys.executable, "--only-binary", package)
    _root().mkdir(parents=True, exist_ok=True)
    while parse_version(versions[-1]) > parse_version(first):
        (locked,) = _resolve(purpose, [f"{package}<={versions[-1]},!={versions[-1]}"], *options)
        versions.append(locked["version"])
    return versions[-2:0:-1]


def _release_date_options(purpose: str, requirements: list[str], *options: str) -> list[str]:
    """Return uv options that exclude dependencies newer than the release, since they can break it."""
    uploads: list[datetime] = [
        wheel["upload-time"]
        for package in _resolve(purpose, requirements, "--no-deps", *options)
        for wheel in package["wheels"]
        if "upload-time" in wheel
    ]
    if not uploads:
        say("the package index has no upload times, so dependencies resolve to today's versions")
        return []
    return ["--exclude-newer", (max(uploads) + _UPLOADS_TRAIL_BY).isoformat()]


def _wheel_date_options(purpose: str, pins: dict[str, Version], *options: str) -> list[str]:
    """Return the date options for a custom wheel, from the official release with the same number.

    If there is no such release, the wheel gets today's dependencies.
    """
    try:
        return _release_date_options(
            purpose, [f"{name}=={version.public}" for name, version in pins.items()], *options
        )
    except EngineError:
        return []


def _pins_in(packages: list[Document]) -> list[str]:
    return [f"{package['name']}=={package['version']}" for package in packages]


def _resolve(purpose: str, requirements: list[str], *options: str) -> list[Document]:
    """Resolve requirements with uv, and return the package entries of the resulting pylock.toml."""
    with tempfile.TemporaryDirectory() as folder:
        requirements_file, lock = Path(folder, "wanted.in"), Path(folder, "pylock.toml")
        requirements_file.write_text("\n".join(requirements))
        _run_uv(purpose, "pip", "compile", "-o", str(lock), *options, str(requirements_file))
        return list(tomllib.loads(lock.read_text())["packages"])


def _run_uv(purpose: str, *arguments: str) -> None:
    """Run uv. `purpose` labels the progress meter, and completes the error "cannot ..."."""
    environment = {"UV_CACHE_DIR": str(cache_dir("uv")), **uv_environment()}
    lines: list[str] = []
    with (
        isolated_uv_folder() as folder,
        subprocess.Popen(
            [find_uv_bin(), *arguments],
            cwd=folder,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as uv,
        ProgressMeter(purpose, "large files", lambda: _status_of(lines))
        if "install" in arguments
        else nullcontext(),
    ):
        assert uv.stderr
        for line in uv.stderr:
            lines.append(line.strip())
    if uv.returncode:
        start = next((number for number, line in enumerate(lines) if line.startswith("error")), -10)
        cause = ": the package index has no such release" if _NO_RELEASE.search(" ".join(lines)) else ""
        raise EngineError("\n".join([f"cannot {purpose}{cause}", *lines[start:]]))


def _status_of(uv_lines: list[str]) -> ProgressStatus:
    begun, done = (sum(line.startswith(word) for line in uv_lines) for word in ("Downloading", "Downloaded"))
    return ProgressStatus("downloading" if done < begun else "installing", done, begun)


def installed_sizes() -> dict[str, int]:
    """Return the size in bytes of each installed environment, by name."""
    return {
        folder.name: sum(path.lstat().st_size for path in folder.rglob("*"))
        for folder in sorted(_root().glob("vllm-*"))
        if folder.is_dir()
    }


def remove(name: str) -> None:
    """Delete an environment that is not in use, and empty uv's download cache."""
    known = [folder.name for folder in _root().glob("vllm-*") if folder.is_dir()]
    if name not in known:
        raise InputError(
            f"no environment is named {name!r}. Installed: {', '.join(sorted(known)) or 'none'}."
        )
    folder = _root() / name
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(f"{folder}/") for word in process.info["cmdline"] or ()):
            raise InputError(f"{name} is in use by process {process.pid}. Stop that process first.")
    try:
        with FileLock(f"{folder}.lock", timeout=0):
            (folder / _READY_MARKER).unlink(missing_ok=True)
            shutil.rmtree(folder)
    except Timeout:
        raise InputError(f"{name} is being installed. Remove it when that has finished.") from None
    # An environment's files are hard links into uv's download cache, so only emptying that frees the disk.
    if cache_dir("uv").is_dir():
        _run_uv("empty the download cache", "cache", "clean", "--cache-dir", str(cache_dir("uv")))


def versions_in(python: Path) -> dict[str, str]:
    """Return the package versions of an existing environment, without importing from it or writing to it."""
    try:
        result = subprocess.run(
            [python, "-B", "-c", _VERSIONS_SCRIPT], capture_output=True, text=True, timeout=120, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or "it does not run as Python"
        raise InputError(f"--vllm-python {python}: {cause}") from None
    versions: dict[str, str] = parse_json(
        result.stdout.strip().rpartition("\n")[2], f"--vllm-python {python}"
    )
    return versions
