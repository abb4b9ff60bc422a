"""What OLD and NEW can be."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.deployments.serving import ExtraFlags
from kvconform.errors import InputError
from kvconform.records.record import RunRecord
from kvconform.records.storage import load_record
from kvconform.releases import parse_version
from kvconform.servers.http import base_url
from kvconform.support.files import user_path

_RELEASES = re.compile(r"(?:vllm==)?(v?\d[\w.+!]*?)(?:\s*,\s*(?:lmcache==)?(v?\d[\w.+!]*)?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Engine:
    """One of the first three is set."""

    vllm: str | None = None
    python: str | None = None
    url: str | None = None
    lmcache: str | None = None
    arguments: tuple[str, ...] = ()
    """Serve flags for this side alone."""

    @property
    def options(self) -> dict[str, str | None]:
        """Those of `kvconform test`, as argparse names them."""
        return {"vllm": self.vllm, "vllm_python": self.python, "vllm_url": self.url, "lmcache": self.lmcache}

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
class Stored:
    path: Path
    record: RunRecord

    @property
    def name(self) -> str:
        return self.record.engine_name


Side = Engine | Stored


def with_arguments(side: Side, arguments: Sequence[str], option: str) -> Side:
    if not arguments:
        return side
    if not isinstance(side, Engine) or side.url:
        raise InputError(f"{option} is for a side that kvconform starts, and not for a URL or a record")
    try:
        ExtraFlags.parse(arguments, Path.cwd())
    except InputError as error:
        raise InputError(str(error).replace("--vllm-arg", option, 1)) from None
    return replace(side, arguments=tuple(arguments))


def parse_side(text: str, lmcache: str | None) -> Side:
    """`lmcache` is for a side that names none."""
    lmcache = lmcache and str(parse_version(lmcache))
    if "://" in text or re.fullmatch(r"[\w.-]+:\d+(/v1)?/?", text):
        return Engine(url=base_url(text), lmcache=lmcache)
    if (found := _RELEASES.fullmatch(text.strip())) and not text.lower().endswith((".json", ".gz")):
        own = found[2] and str(parse_version(found[2]))
        return Engine(vllm=str(parse_version(found[1])), lmcache=own or lmcache)
    path = user_path(text)
    if not (text and path.exists()):
        raise InputError(
            f"{text!r} is no file, and no release such as 0.35.0, pair such as 0.32.0,0.5.7.post1, or URL"
        )
    if path.is_dir() or re.fullmatch(r"python[\d.]*", path.name):
        return Engine(python=str(path.absolute()), lmcache=lmcache)
    return Stored(path, load_record(path))
