"""One cached virtual environment for each official release, or pair of releases."""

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
from kvconform.support.installer import folder_of_no_project, uv_environment
from kvconform.support.progress import ProgressMeter, ProgressStatus, say

FIRST_GB, FURTHER_GB = 8, 5  # environments share the files of equal wheels
# Kernels and their compilers, which only a GPU would load.
_GPU_ONLY = re.compile(
    r"(flashinfer-.*|nvidia-cutlass-dsl.*|nvidia-cudnn-frontend|nvidia-nvvm|nvidia-cuda-nvcc|nccl-extensions"
    r"|quack-kernels|tilelang|tokenspeed-.*|z3-solver|pynvvideocodec)=="
)
# It decodes only video and audio, and without the machine's FFmpeg its import stops vLLM 0.25.0.
_NEEDS_FFMPEG = "torchcodec==0."
_NO_RELEASE = re.compile(r"there is no version of (vllm|lmcache)==")
_READY = "kvconform-as-released"
# A release's own companions, such as its kernels, can be uploaded a little after it.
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


def name_of(vllm: str, lmcache: str | None = None, wheel: str | None = None) -> str:
    """Two wheels of one version may differ."""
    name = "-".join(f"{name}-{version}" for name, version in _pins(vllm, lmcache).items())
    if wheel is None:
        return name
    digest = hashlib.sha256(wheel.encode()).hexdigest() if "://" in wheel else file_sha256(Path(wheel))
    return f"{name}-wheel-{digest[:8]}"


def free_gb() -> float:
    _root().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(_root()).free / 1e9


def is_installed(vllm: str, lmcache: str | None = None, wheel: str | None = None) -> bool:
    return _is_ready(_root() / name_of(vllm, lmcache, wheel))


def _is_ready(folder: Path) -> bool:
    return (folder / _READY).exists() and (folder / "bin" / "python").exists()


def install(vllm: str, lmcache: str | None = None, wheel: str | None = None) -> Path:
    """The environment's Python, installing it first if need be. `wheel` replaces the index's vLLM."""
    pins, folder = _pins(vllm, lmcache), _root() / name_of(vllm, lmcache, wheel)
    python = folder / "bin" / "python"
    _root().mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if _is_ready(folder):
            return python
        requirements = [f"{name}=={version}" for name, version in pins.items()]
        wanted = " with ".join(requirements)
        needed = FURTHER_GB if any(_root().glob(f"*/{_READY}")) else FIRST_GB
        if (free := free_gb()) < needed:
            raise EngineError(
                f"{wanted} needs {needed} GB, and the cache's disk has {free:.1f} free. "
                "`kvconform engines list` shows what can be removed, and KVCONFORM_CACHE moves the cache."
                f"\nIt is in {_root()}."
            )
        say(f"installing {wanted}. This takes minutes, once.")
        try:
            purpose, wheels = f"install {wanted}", ("--python", str(python), "--only-binary", ",".join(pins))
            _uv(purpose, "venv", "--clear", "--python", sys.executable, str(folder))
            own = wheel and f"vllm @ {wheel if '://' in wheel else Path(wheel).as_uri()}"
            day = (
                _as_of_its_release(purpose, pins, *wheels)
                if own
                else _as_released(purpose, requirements, *wheels)
            )
            # The full set is resolved, so that versions and conflicts are those of a GPU server.
            locked = _resolved(purpose, [own or requirements[0], *requirements[1:]], *wheels, *day)
            kept = [
                own if own and pin.startswith("vllm==") else pin
                for pin in _pins_in(locked)
                if not (_GPU_ONLY.match(pin) or pin.startswith(_NEEDS_FFMPEG))
            ]
            _uv(purpose, "pip", "install", "--no-deps", *wheels, *kept)
            (folder / _READY).touch()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return python


def releases_between(package: str, first: str, last: str) -> list[str]:
    """Those with a wheel, oldest first and without the two ends. uv asks the index that it installs from."""
    purpose, found = f"list the releases of {package}", [last]
    options = ("--no-deps", "--python", sys.executable, "--only-binary", package)
    _root().mkdir(parents=True, exist_ok=True)
    while parse_version(found[-1]) > parse_version(first):
        (locked,) = _resolved(purpose, [f"{package}<={found[-1]},!={found[-1]}"], *options)
        found.append(locked["version"])
    return found[-2:0:-1]


def _as_released(purpose: str, requirements: list[str], *options: str) -> list[str]:
    """uv's options for the dependencies of the release's own day. Later ones can break it."""
    uploads: list[datetime] = [
        wheel["upload-time"]
        for package in _resolved(purpose, requirements, "--no-deps", *options)
        for wheel in package["wheels"]
        if "upload-time" in wheel
    ]
    if not uploads:
        say("the index has no upload times, so the dependencies are today's")
        return []
    return ["--exclude-newer", (max(uploads) + _UPLOADS_TRAIL_BY).isoformat()]


def _as_of_its_release(purpose: str, pins: dict[str, Version], *options: str) -> list[str]:
    """For a build of one's own. One that has no release's number gets today's dependencies."""
    try:
        return _as_released(
            purpose, [f"{name}=={version.public}" for name, version in pins.items()], *options
        )
    except EngineError:
        return []


def _pins_in(packages: list[Document]) -> list[str]:
    return [f"{package['name']}=={package['version']}" for package in packages]


def _resolved(purpose: str, requirements: list[str], *options: str) -> list[Document]:
    """The packages, as a pylock.toml has them."""
    with tempfile.TemporaryDirectory() as folder:
        wanted, lock = Path(folder, "wanted.in"), Path(folder, "pylock.toml")
        wanted.write_text("\n".join(requirements))
        _uv(purpose, "pip", "compile", "-o", str(lock), *options, str(wanted))
        return list(tomllib.loads(lock.read_text())["packages"])


def _uv(purpose: str, *arguments: str) -> None:
    environment = {"UV_CACHE_DIR": str(cache_dir("uv")), **uv_environment()}
    lines: list[str] = []
    with (
        folder_of_no_project() as folder,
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
        cause = ": the package index has no such release" * bool(_NO_RELEASE.search(" ".join(lines)))
        raise EngineError("\n".join([f"cannot {purpose}{cause}", *lines[start:]]))


def _status_of(uv_lines: list[str]) -> ProgressStatus:
    begun, done = (sum(line.startswith(word) for line in uv_lines) for word in ("Downloading", "Downloaded"))
    return ProgressStatus("downloading" if done < begun else "installing", done, begun)


def installed() -> dict[str, int]:
    """Each environment's name and its size in bytes."""
    return {
        folder.name: sum(path.lstat().st_size for path in folder.rglob("*"))
        for folder in sorted(_root().glob("vllm-*"))
        if folder.is_dir()
    }


def remove(name: str) -> None:
    known = [folder.name for folder in _root().glob("vllm-*") if folder.is_dir()]
    if name not in known:
        raise InputError(
            f"no environment is named {name!r}. Installed: {', '.join(sorted(known)) or 'none'}."
        )
    folder = _root() / name
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(f"{folder}/") for word in process.info["cmdline"] or ()):
            raise InputError(f"{name} is in use by process {process.pid}")
    try:
        with FileLock(f"{folder}.lock", timeout=0):
            (folder / _READY).unlink(missing_ok=True)
            shutil.rmtree(folder)
    except Timeout:
        raise InputError(f"{name} is being installed") from None
    # Its files are hard links into the download cache, so only this frees the disk.
    if cache_dir("uv").is_dir():
        _uv("empty the download cache", "cache", "clean", "--cache-dir", str(cache_dir("uv")))


def versions_in(python: Path) -> dict[str, str]:
    """The packages of someone else's environment, without importing or writing anything there."""
    try:
        done = subprocess.run(
            [python, "-B", "-c", _VERSIONS_SCRIPT], capture_output=True, text=True, timeout=120, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or "it does not run as Python"
        raise InputError(f"--vllm-python {python}: {cause}") from None
    versions: dict[str, str] = parse_json(done.stdout.strip().rpartition("\n")[2], f"--vllm-python {python}")
    return versions
