"""Finding and downloading public traces, each of which is pinned by its SHA-256."""

import hashlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from tqdm import tqdm

from kvconform.errors import InputError, UnavailableError
from kvconform.support.directories import cache_dir
from kvconform.support.files import file_sha256
from kvconform.support.outputs import atomic_bytes

_TIMEOUT_S = 60


@dataclass(frozen=True)
class TraceAccess:
    """The folders to search for public traces (--trace-dir), and whether to download them (--download)."""

    folders: tuple[Path, ...] = ()
    download: bool = False


def check_sha256(origin: object, found: str, pinned: str) -> None:
    if found != pinned.lower():
        raise InputError(
            f"{origin}: checksum mismatch: its SHA-256 is {found}, but the case pins {pinned}. "
            "Use the pinned file, or update source.sha256."
        )


def candidate_paths(url: str, sha256: str, access: TraceAccess) -> list[Path]:
    """Return the paths at which a public trace is looked for. The last one is in the download cache."""
    name = PurePosixPath(urlsplit(url).path).name
    return [*(folder / name for folder in access.folders), cache_dir("traces", sha256.lower(), name)]


def pinned_file(url: str, sha256: str, access: TraceAccess) -> Path:
    """Return the path of a public trace with a verified checksum, downloading it if needed and allowed."""
    for folder in access.folders:
        if not folder.is_dir():
            raise InputError(f"--trace-dir {folder}: not a folder. Name the folder that holds the trace.")
    candidates = candidate_paths(url, sha256, access)
    cached = candidates[-1]
    for path in candidates:
        if path.is_file():
            check_sha256(path, file_sha256(path), sha256)
            return path
    if not access.download:
        raise UnavailableError(
            f"{cached.name} is not on this machine. Give --download, or --trace-dir with its folder."
        )
    _download(url, sha256, cached)
    return cached


def _download(url: str, sha256: str, target: Path) -> None:
    import requests

    digest = hashlib.sha256()
    with atomic_bytes(target) as file, tqdm(desc=target.name, unit="B", unit_scale=True, disable=None) as bar:
        try:
            with requests.get(url, stream=True, timeout=_TIMEOUT_S) as reply:
                reply.raise_for_status()
                for chunk in reply.iter_content(2**20):
                    digest.update(chunk)
                    bar.update(file.write(chunk))
        except requests.RequestException as error:
            raise InputError(
                f"{url}: the download failed: {error}. Try again, or give --trace-dir with a local copy."
            ) from None
        check_sha256(url, digest.hexdigest(), sha256)
