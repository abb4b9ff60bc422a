"""The engine environments that one command installs for itself, and removes as the disk fills."""

from dataclasses import dataclass, field

from kvconform.errors import InputError
from kvconform.gating.sides import EngineSide
from kvconform.installation import environments
from kvconform.support.progress import say


@dataclass
class InstalledEnvironments:
    """The environments that the current command installed, which are the only ones that it removes."""

    names: list[str] = field(default_factory=list)

    def free_disk_space_for(self, engine: EngineSide) -> None:
        """Remove the oldest environments until there is enough disk space to install `engine`."""
        assert engine.vllm
        if not environments.is_installed(engine.vllm, engine.lmcache):
            while self.names and environments.free_gb() < environments.FIRST_INSTALL_GB:
                self._remove(self.names[0])
            self.track(engine)

    def track(self, *engines: EngineSide) -> None:
        """Record the engines that are not installed now as removable, since a rerun may install them."""
        for engine in engines:
            assert engine.vllm
            name = environments.environment_name(engine.vllm, engine.lmcache)
            if name not in self.names and not environments.is_installed(engine.vllm, engine.lmcache):
                self.names.append(name)

    def keep_only(self, *engines: EngineSide) -> None:
        kept = {
            environments.environment_name(engine.vllm, engine.lmcache) for engine in engines if engine.vllm
        }
        for name in [name for name in self.names if name not in kept]:
            self._remove(name)

    def _remove(self, name: str) -> None:
        self.names.remove(name)
        try:
            environments.remove(name)
            say(f"removed the environment {name}")
        except InputError:  # The install failed, or another run now uses the environment.
            pass
