"""What is under test: an official wheel, an existing environment, or a running server."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from kvconform.engines import environments
from kvconform.engines.client import API_KEY_VARIABLE, Client, base_url
from kvconform.engines.engine import WEIGHTLESS_ALIAS, Engine, Lmcache, read_geometry, served_model
from kvconform.errors import InputError
from kvconform.estimates.releases import CHUNK_SIZE, parse_version
from kvconform.models.profiles import Profile
from kvconform.support.files import user_path


@dataclass(frozen=True)
class Target:
    vllm: str
    lmcache: str | None = None
    python: str | None = None
    url: str | None = None
    lmcache_url: str | None = None
    served_names: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return "url" if self.url else "python" if self.python else "wheel"

    @property
    def weightless(self) -> bool:
        return not self.url or WEIGHTLESS_ALIAS in self.served_names

    def describe(self) -> str:
        how = {"url": "a running server", "python": "an existing environment", "wheel": "official wheels"}
        pair = f" with LMCache {self.lmcache}" if self.lmcache else ""
        return f"vLLM {self.vllm}{pair} ({how[self.kind]}{', weightless' if self.weightless else ''})"

    def interpreter(self) -> Path:
        return Path(self.python) if self.python else environments.install(self.vllm, self.lmcache)


def resolve_target(
    vllm: str | None,
    python: str | None,
    url: str | None,
    lmcache: str | None,
    lmcache_url: str | None,
    timeout_s: float,
) -> Target | None:
    if sum(given is not None for given in (vllm, python, url)) > 1:
        raise InputError("give only one of --vllm, --vllm-python and --vllm-url")
    if lmcache_url and not (url and lmcache):
        raise InputError("--lmcache-url goes with --vllm-url and --lmcache VERSION")
    lmcache = None if lmcache is None else str(parse_version(lmcache))
    if url is not None:
        return _running_server(base_url(url), lmcache, lmcache_url and base_url(lmcache_url), timeout_s)
    if python is not None:
        return _existing_environment(python, lmcache)
    if vllm is not None:
        return Target(str(parse_version(vllm)), lmcache)
    if lmcache:
        raise InputError("--lmcache needs vLLM in front of it: give --vllm, --vllm-python or --vllm-url")
    return None


def _running_server(url: str, lmcache: str | None, lmcache_url: str | None, timeout_s: float) -> Target:
    client = _client(url, timeout_s)
    try:
        names = tuple(model["id"] for model in client.json("/v1/models")["data"])
        version = str(parse_version(client.json("/version")["version"]))
    except (KeyError, TypeError):
        raise InputError(f"--vllm-url {url}: /v1/models and /version do not answer as vLLM's do") from None
    return Target(version, lmcache, url=url, lmcache_url=lmcache_url, served_names=names)


def _existing_environment(python: str, lmcache: str | None) -> Target:
    # Not resolved: a virtual environment's python is a link out of it.
    path = user_path(python).absolute()
    path = path / "bin" / "python" if path.is_dir() else path
    versions = environments.versions_in(path)
    if "vllm" not in versions:
        raise InputError(f"--vllm-python {python}: vLLM is not installed there")
    if lmcache and parse_version(versions.get("lmcache", "0")).public != parse_version(lmcache).public:
        raise InputError(
            f"--vllm-python {python}: its LMCache is {versions.get('lmcache', 'missing')}, not {lmcache}"
        )
    return Target(versions["vllm"], lmcache, python=str(path))


def _client(url: str, timeout_s: float) -> Client:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{API_KEY_VARIABLE} holds characters that cannot go into an HTTP header")
    return Client(url, timeout_s, key)


def connect(
    target: Target,
    profile: Profile,
    model_name: str | None,
    log: Path | None,
    may_reset: bool,
    timeout_s: float,
) -> Engine:
    assert target.url
    client = _client(target.url, timeout_s)
    model = served_model(client, profile, model_name)
    geometry, lmcache = read_geometry(client, model), None
    if target.lmcache:
        status = Client(target.lmcache_url, timeout_s) if target.lmcache_url else None
        chunk_size = status.json("/status").get("chunk_size", CHUNK_SIZE) if status else CHUNK_SIZE
        geometry, lmcache = replace(geometry, chunk_size=chunk_size), Lmcache(target.lmcache, status)
    return Engine(
        target.vllm,
        client,
        model["id"],
        geometry,
        target.weightless,
        log,
        may_reset=may_reset,
        lmcache=lmcache,
    )
