"""Chooses the engine under test: an official wheel, a custom build, an environment or a running server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvconform.clients.http import HttpClient, base_url
from kvconform.engines.vllm import api
from kvconform.errors import InputError
from kvconform.installation import environments
from kvconform.installation.builds import require_build
from kvconform.processes.runtime import Runtime
from kvconform.releases import parse_version
from kvconform.support.files import user_path
from kvconform.support.secrets import api_key


@dataclass(frozen=True)
class EngineChoice:
    """The vLLM and LMCache versions to test, and where they come from."""

    vllm: str
    lmcache: str | None = None
    python: str | None = None
    url: str | None = None
    lmcache_url: str | None = None
    served_names: tuple[str, ...] = ()
    wheel: str | None = None

    @property
    def kind(self) -> Literal["url", "python", "wheel"]:
        if self.url:
            return "url"
        return "python" if self.python else "wheel"

    @property
    def weightless(self) -> bool:
        """True if the engine is a weightless server: one that kvconform starts, or serves at the URL."""
        return not self.url or api.WEIGHTLESS_ALIAS in self.served_names

    def describe(self) -> str:
        source = {
            "url": "a running server",
            "python": "an existing environment",
            "wheel": "a build of your own" if self.wheel else "official wheels",
        }[self.kind]
        with_lmcache = f" with LMCache {self.lmcache}" if self.lmcache else ""
        return f"vLLM {self.vllm}{with_lmcache} ({source}{', weightless' if self.weightless else ''})"

    @property
    def is_installed(self) -> bool:
        return bool(self.python) or environments.is_installed(self.vllm, self.lmcache, self.wheel)

    def interpreter(self) -> Path:
        """Return the engine's Python, installing its environment first if necessary."""
        return Path(self.python) if self.python else environments.install(self.vllm, self.lmcache, self.wheel)

    def runtime(self, workspace: Path, timeout_s: float, owner_pid: int | None = None) -> Runtime:
        return Runtime(self.interpreter(), self.vllm, self.lmcache, workspace, timeout_s, owner_pid)


def choose(
    vllm: str | None,
    python: str | None,
    url: str | None,
    lmcache: str | None,
    lmcache_url: str | None,
    timeout_s: float,
) -> EngineChoice | None:
    """Return the engine that the command-line options name, or None if they name none."""
    if sum(given is not None for given in (vllm, python, url)) > 1:
        raise InputError("give only one of --vllm, --vllm-python and --vllm-url")
    if lmcache_url and not (url and lmcache):
        raise InputError("--lmcache-url goes with --vllm-url and --lmcache VERSION")
    lmcache = None if lmcache is None else str(parse_version(lmcache))
    if url is not None:
        return _running_server(base_url(url), lmcache, lmcache_url and base_url(lmcache_url), timeout_s)
    if python is not None or vllm is not None:
        return choose_engine_to_start(vllm, python, lmcache)
    if lmcache:
        raise InputError("--lmcache needs vLLM in front of it: give --vllm, --vllm-python or --vllm-url")
    return None


def choose_engine_to_start(vllm: str | None, python: str | None, lmcache: str | None = None) -> EngineChoice:
    """Return an engine that kvconform starts itself, from an existing environment or from a build."""
    lmcache = lmcache and str(parse_version(lmcache))
    if python is not None:
        return _existing_environment(python, lmcache)
    build = require_build(vllm or "")
    return EngineChoice(build.version, lmcache, wheel=build.wheel)


def _running_server(url: str, lmcache: str | None, lmcache_url: str | None, timeout_s: float) -> EngineChoice:
    """Ask a running server for its version and its model names."""
    client = HttpClient(url, timeout_s, api_key())
    names = tuple(model.id for model in api.served_models(client))
    try:
        version = str(parse_version(client.json("/version", api.VersionResponse).version))
    except InputError:
        raise client.error(
            "the server's /version did not answer with a release number. Check --vllm-url."
        ) from None
    return EngineChoice(version, lmcache, url=url, lmcache_url=lmcache_url, served_names=names)


def _existing_environment(python: str, lmcache: str | None) -> EngineChoice:
    # Symlinks are not resolved, because a virtual environment's python links to a file outside it.
    path = user_path(python).absolute()
    path = path / "bin" / "python" if path.is_dir() else path
    versions = environments.versions_in(path)
    if "vllm" not in versions:
        raise InputError(
            f"--vllm-python {python}: vLLM is not installed there. "
            "Give the Python of an environment that has vLLM."
        )
    if lmcache and parse_version(versions.get("lmcache", "0")).public != parse_version(lmcache).public:
        raise InputError(
            f"--vllm-python {python}: its LMCache is {versions.get('lmcache', 'missing')}, not {lmcache}. "
            "Install that release there, or change --lmcache."
        )
    return EngineChoice(versions["vllm"], lmcache, python=str(path))
