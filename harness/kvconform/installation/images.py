"""Finds the vLLM release that a container image holds, from the image's name."""

import re

from kvconform.errors import InputError
from kvconform.releases import TESTED_VLLM, parse_version

_REFERENCE = re.compile(r"(?P<name>(?:[\w.:-]+/)*[\w.-]+)(?::(?P<tag>\w[\w.-]*))?(?:@sha256:\w+)?")
_NUMBER = r"\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?"
_OFFICIAL_TAG = re.compile(rf"v?({_NUMBER})(?:-(?:cu\d+|x86_64|aarch64|arm64|ubuntu[\d.]+))*")
_WITHIN_A_TAG = re.compile(rf"vllm[_-]?v?({_NUMBER})(?![.\w]*dev)")
_COMMIT = re.compile(r"nightly.*?-([0-9a-f]{7,40})$")
_UPSTREAM = "git+https://github.com/vllm-project/vllm"


def is_image(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text)) and (":" in text or "vllm-openai" in text)


def find_release(image: str) -> str | None:
    """Return the vLLM release that an image's tag names, or None.

    Only vLLM's official images and their mirrors have the bare release as their tag. Any other image needs a
    tag such as `vllm-0.36.0`.
    """
    if not (reference := _REFERENCE.fullmatch(image)):
        return None
    *owners, name = reference["name"].split("/")
    is_official = name.startswith(("vllm-openai", "vllm-cpu-release")) and "lmcache" not in owners
    tag = reference["tag"] or ""
    number = _OFFICIAL_TAG.fullmatch(tag) if is_official else None
    number = number or _WITHIN_A_TAG.search(tag)
    return str(parse_version(number[1])) if number else None


def short_name(image: str) -> str:
    """Return an image's name and tag without its registry, which may be a private host."""
    found = _REFERENCE.fullmatch(image)
    return f"{found['name'].rpartition('/')[2]}:{found['tag'] or 'latest'}" if found else "of the file"


def require_release(image: str) -> str:
    """Return the vLLM release that an image's tag names, or raise an `InputError`."""
    if release := find_release(image):
        return release
    problem = f"the image {short_name(image)} names no vLLM release."
    if commit := _COMMIT.search(image):
        raise InputError(f"{problem} Give its commit, as {_UPSTREAM}@{commit[1]}, or its wheel.")
    raise InputError(
        f"{problem} Give the release that it holds, such as {TESTED_VLLM[-1]}, "
        "which `vllm --version` prints inside it. "
        f"For a nightly or a fork, give its wheel, a checkout, or a git ref such as {_UPSTREAM}@COMMIT."
    )
